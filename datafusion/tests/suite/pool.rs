//! The pool's decisions, as one of DataFusion's operators meets them.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use memweir::{MemTracker, untracked};
use memweir_datafusion::SessionMemory;

use crate::support::*;

fn consumer(context: &TaskContext, can_spill: bool) -> MemoryReservation {
    MemoryConsumer::new("consumer").with_can_spill(can_spill).register(context.memory_pool())
}

/// What the calling operator uses and has reserved, in whole MiB.
fn held_mib() -> (usize, usize) {
    let own = MemTracker::current().unwrap();
    let round = |bytes| (bytes + MIB / 2) / MIB;
    (round(own.used_bytes()), round(own.reserved_bytes()))
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_counts_twice_whichever_comes_first() {
    let outcome = as_operator(&Rig::new(64 * MIB).session(1), async |context| {
        let declared = consumer(&context, false);
        let measured_first = vec![1u8; 20 * MIB];
        declared.try_grow(20 * MIB)?;
        assert_eq!(held_mib(), (20, 0));

        declared.try_grow(32 * MIB)?;
        assert_eq!(held_mib(), (20, 32));
        let declared_first = vec![1u8; 24 * MIB];
        assert_eq!(held_mib(), (44, 8));
        assert_eq!(context.memory_pool().reserved(), 52 * MIB);

        drop((measured_first, declared_first));
        declared.shrink(50 * MIB);
        assert_eq!(held_mib(), (0, 2));
        drop(declared);
        assert_eq!(held_mib(), (0, 0));
        Ok(())
    });
    outcome.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_operator_holds_counts_though_it_declares_less() {
    for can_spill in [false, true] {
        let outcome = as_operator(&Rig::new(64 * MIB).session(1), async move |context| {
            let declared = consumer(&context, can_spill);
            declared.try_grow(3 * MIB)?;
            let undeclared = Vec::from_iter(std::iter::repeat_n(
                vec![1u8; MIB],
                if can_spill { 33 } else { 65 },
            ));
            assert!(declared.try_grow(1).is_err());
            drop(undeclared);
            declared.try_grow(1)
        });
        outcome.await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_a_neighbour_can_make_room_for_waits_at_the_next_safe_point() {
    let rig = Arc::new(Rig::new(64 * MIB));
    let neighbour = rig.runtime.query("neighbour").minimum(40 * MIB).start().unwrap();
    let session = install(SessionMemory::new(&rig.runtime), 1);
    let input = plan(&session, "SELECT 1").await;
    let query = tokio::spawn(async move {
        as_operator(&session, async move |context| {
            let declared = consumer(&context, false);
            assert!(declared.try_grow(65 * MIB).is_err(), "no wait could make room for this");
            declared.try_grow(40 * MIB)?;
            // As when it asks its input for a batch.
            datafusion::physical_plan::collect(input, context).await?;
            untracked(|| drop(declared));
            Ok(())
        })
        .await
    });
    until("the query waits", || rig.runtime.history().counts.pauses > 0).await;
    assert!(!query.is_finished());
    drop(neighbour);
    query.await.unwrap().unwrap();
}
