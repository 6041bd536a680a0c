//! Small build sides: built side by side, and decoded only when that pays.

use futures::{FutureExt, StreamExt, stream};
use memweir::spill::Latch;
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use super::join::check;
use super::oracle::{self, JOIN_TYPES};
use crate::{Join, JoinType};

/// Large enough for a build side of 4 MiB to be one table.
const PLANNED: Setup = Setup { memory_bytes: 64 << 20, ..ROOMY };

#[test]
fn a_build_side_that_starts_early_does_not_wait_for_the_one_before_it() {
    let (table, join) = (keyed(50, 9, Some), Join::new(JoinType::Semi, &[("key", "key")]));
    let finishes = |starts_early: bool| {
        let (plan, second_started) = (ROOMY.plan(), Latch::new());
        let (guard, rows) = (second_started.guard(), [table.clone(), table.clone()]);
        let [first, second] = rows;
        let first = stream::once(async move {
            std::future::poll_fn(|cx| second_started.poll_open(cx)).await;
            Ok(first)
        });
        let second = stream::once(async move {
            drop(guard);
            Ok(second)
        });
        let [first, second] = [first.boxed(), second.boxed()]
            .map(|rows| plan.streams(table.schema(), vec![rows]).build_side());
        let second = if starts_early { second.starting_early() } else { second };
        let joined = input(&plan, &table).probe(first, &join).unwrap().probe(second, &join);
        joined.unwrap().for_each(|_| std::future::ready(Ok(())));

        let runtime = memweir::Runtime::builder().budget(64 << 20).build().unwrap();
        let query = runtime.query("test").start().unwrap();
        let mut all = futures::future::try_join_all(plan.into_drivers(&query));
        (0..1000).find_map(|_| (&mut all).now_or_never()).is_some_and(|outcome| outcome.is_ok())
    };
    assert_eq!([finishes(false), finishes(true)], [false, true]);
}

#[test]
fn build_sides_that_start_early_give_the_same_rows_in_the_minimum() {
    let rng = &mut seeded_rng();
    for outer_type in JOIN_TYPES {
        // An empty outer side stops the inner one, which has started by then.
        let outer = keyed([0, 900, 900][rng.usize(..3)], 300, |id| Some(id * 2));
        let (left, inner) = (keyed(600, 9, Some), keyed(1500, 300, |id| Some(id * 3)));
        let (on, is_shared) = ([("key", "key")], rng.bool());
        let run = Setup { drivers: rng.usize(2..4), ..Setup::random(rng) }.run(|plan| {
            let outer = input(plan, &outer).build_side().starting_early();
            // The reader of a shared flow has to wait for it.
            let [inner] = match is_shared {
                true => input(plan, &inner).share()?,
                false => [input(plan, &inner)],
            };
            input(plan, &left)
                .probe(inner.build_side().starting_early(), &Join::new(JoinType::Anti, &on))?
                .probe(outer, &Join::new(outer_type, &on))
        });
        let kept = oracle::join(&rows_of(&left), &rows_of(&inner), 3, &[1], JoinType::Anti);
        run.assert_rows(&oracle::join(&kept, &rows_of(&outer), 3, &[1], outer_type));
    }
}

#[test]
fn a_table_is_decoded_in_mid_probe_and_not_for_a_few_pairs() {
    let spreads: [fn(i64) -> i64; 2] = [|id| id, |id| id.wrapping_mul(0x5851_f42d_4c95_7f2d)];
    for (spread, join_type) in spreads.into_iter().zip([JoinType::Inner, JoinType::Left]) {
        let right = keyed(10_000, 200, |id| Some(spread(id % 9000)));
        let [few, many] = [20, 6000].map(|rows| {
            let left = keyed(rows, 9, |id| Some(spread(id * 2)));
            check(&PLANNED, &left, &right, &[1], join_type).profile.peak_bytes
        });
        let decoded_bytes = right.num_rows() * 200;
        assert!(few + decoded_bytes / 2 < many, "{few} and {many}");
    }
}
