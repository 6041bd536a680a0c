//! A join table that was read back from disk, while its memory is taken away.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::kernels::cmp::lt;
use fastrand::Rng;
use futures::executor::block_on;
use memweir::{Lock, Runtime, untracked};
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use super::oracle::{self, JOIN_TYPES};
use crate::{Join, JoinSide, JoinType};

const SPARE_BYTES: usize = 4 << 20;
const PROBE_ROWS: usize = 400;
const BUILD_ROWS: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pressure {
    /// A rival waits for all the spare memory while the consumer stalls.
    Rival,
    LowerLimit,
    /// A rival asks for memory that it can do without.
    OptionalRival,
    /// A rival is refused, under force-spill.
    Forced,
}

/// One key's pairs fill several batches, and each side has keys that the other lacks.
fn tables(join_type: JoinType) -> [RecordBatch; 2] {
    let sides = [(PROBE_ROWS, 100, 0, 60), (BUILD_ROWS, 600, 45, 30)];
    sides.map(|(rows, note_bytes, first_key, keys)| {
        let key = |id: i64| first_key + id % keys;
        if join_type.gives_columns_of(JoinSide::Right) {
            return keyed(rows, note_bytes, |id| Some(key(id)));
        }
        // Such a table holds little but its keys, so those are long.
        let ids = || 0..rows as i64;
        let keys = texts(ids().map(|id| format!("{:<600}", key(id))));
        batch([("id", ints(ids())), ("key", keys), ("note", ints(ids()))])
    })
}

/// Spills both sides to one partition, and restores it with memory to spare. `pressure` starts at an
/// early output batch, and then comes and goes. Returns how often each build row was written.
fn join_under(pressure: Pressure, join_type: JoinType, has_condition: bool, rng: &mut Rng) -> f64 {
    println!("{join_type:?} under {pressure:?}, with a condition: {has_condition}");
    let ([left, right], plan) = (tables(join_type), Setup { hash_mask: 0, ..TIGHT }.plan());
    let runtime = Runtime::builder().budget(64 << 20).force_spill(pressure == Pressure::Forced);
    let runtime = runtime.build().unwrap();
    let rival = runtime.query("rival").start().unwrap();
    let (taken, rows) = (Arc::new(Lock::new(None)), Arc::new(Lock::new(Vec::new())));

    let mut join = Join::new(join_type, &[("key", "key")]);
    if has_condition {
        let columns = [(JoinSide::Right, "id"), (JoinSide::Left, "id")];
        join = join.provided(&columns, |pairs| lt(pairs.column(0), pairs.column(1)));
    }
    let (built, released) = (input(&plan, &right).build_side(), Arc::clone(&taken));
    let probed = input(&plan, &left).inspect("release", move |batch| {
        released.lock().take_if(|_| batch.is_none());
        Ok(())
    });
    let odds = [1, 4, 30][rng.usize(..3)];
    let schedule = Lock::new((rng.fork(), rng.usize(..2), false));
    let (sink, held, asker, host) =
        (Arc::clone(&rows), Arc::clone(&taken), rival.clone(), runtime.clone());
    probed.probe(built, &join).unwrap().for_each(move |batch| {
        untracked(|| sink.lock().extend(rows_of(&batch)));
        let (rng, quiet_batches, is_pressing) = &mut *schedule.lock();
        let changes = *quiet_batches == 0;
        *quiet_batches = quiet_batches.checked_sub(1).unwrap_or_else(|| rng.usize(..odds));
        *is_pressing ^= changes;
        let (is_pressing, held, rival, runtime) =
            (*is_pressing, Arc::clone(&held), asker.clone(), host.clone());
        async move {
            match pressure {
                _ if !changes => {}
                Pressure::LowerLimit if is_pressing => {
                    runtime.set_limit(runtime.limit_bytes() - SPARE_BYTES).unwrap();
                }
                Pressure::LowerLimit => {
                    runtime.set_limit(runtime.limit_bytes() + SPARE_BYTES).unwrap();
                }
                _ if !is_pressing => *held.lock() = None,
                Pressure::Rival => *held.lock() = Some(rival.reserve(SPARE_BYTES).await?),
                Pressure::OptionalRival => {
                    assert!(rival.reserve_optional(SPARE_BYTES - (600 << 10)).await?.is_none());
                }
                Pressure::Forced => assert!(rival.try_reserve(SPARE_BYTES).is_err()),
            }
            Ok(())
        }
    });

    runtime.set_limit(plan.minimum_bytes() + SPARE_BYTES).unwrap();
    let query = runtime.query("join").minimum(plan.minimum_bytes()).start().unwrap();
    *taken.lock() = Some(rival.try_reserve(SPARE_BYTES).unwrap());
    block_on(futures::future::try_join_all(plan.into_drivers(&query))).unwrap();

    let condition = |left: &Row, right: &Row| !has_condition || right[ID] < left[ID];
    let expected = match join_type {
        JoinType::NotIn => oracle::join(&rows_of(&left), &rows_of(&right), 3, &[1], join_type),
        _ => oracle::join_where(&rows_of(&left), &rows_of(&right), 3, &[1], join_type, condition),
    };
    assert_same_rows(&rows.lock(), &expected);
    let written_rows: u64 = query.profile().operators.iter().map(|stage| stage.written_rows).sum();
    (written_rows as usize - PROBE_ROWS) as f64 / BUILD_ROWS as f64
}

#[test]
fn every_type_gives_the_table_up_and_resumes_without_thrashing() {
    let rng = &mut seeded_rng();
    for join_type in JOIN_TYPES {
        for pressure in [Pressure::Rival, Pressure::LowerLimit] {
            for has_condition in [false, join_type != JoinType::NotIn] {
                let writes = join_under(pressure, join_type, has_condition, rng);
                // The spill, one revocation of the whole table, and one for each halving.
                assert!((2.0..=6.0).contains(&writes), "{writes}");
            }
        }
    }
}

#[test]
fn the_table_is_kept_from_an_optional_request_and_under_force_spill() {
    for pressure in [Pressure::OptionalRival, Pressure::Forced] {
        assert_eq!(join_under(pressure, JoinType::Full, false, &mut seeded_rng()), 1.0);
    }
}
