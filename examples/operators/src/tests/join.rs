//! Joins against the oracle.

use std::sync::Arc;

use arrow::array::{BooleanArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp::lt;
use arrow::datatypes::{DataType, Field};
use memweir::{Lock, untracked};
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use super::oracle::{self, JOIN_TYPES};
use crate::{Flow, Join, JoinSide, JoinType, SortKey};

/// Joins two tables of the same columns, and compares the result with the oracle's.
#[track_caller]
pub fn check(
    setup: &Setup,
    left: &RecordBatch,
    right: &RecordBatch,
    keys: &[usize],
    join_type: JoinType,
) -> Execution {
    println!("{join_type:?} on {keys:?} of {} and {} rows", left.num_rows(), right.num_rows());
    let names = keys.iter().map(|&key| left.schema_ref().field(key).name());
    let join = Join::new(join_type, &names.map(|name| (name, name)).collect::<Vec<_>>());
    let run = setup.run(|plan| input(plan, left).join(input(plan, right), &join));
    run.assert_rows(&oracle::join(
        &rows_of(left),
        &rows_of(right),
        left.num_columns(),
        keys,
        join_type,
    ));
    run
}

#[test]
fn every_type_agrees_with_the_oracle() {
    let rng = &mut seeded_rng();
    for join_type in JOIN_TYPES.repeat(4) {
        let (left, right) = (any_table(rng, 1200, 6), any_table(rng, 2400, 12));
        let keys: &[usize] = match join_type {
            JoinType::NotIn => &[NUMBER],
            _ if rng.bool() => &[WORD, NUMBER],
            _ => &[NUMBER, WORD, REAL],
        };
        check(&Setup::random(rng), &left, &right, keys, join_type);
    }
}

/// Joins where the left `id` is below the right one and the left `compared` is not NULL.
#[track_caller]
fn check_condition(
    setup: &Setup,
    [left, right]: [&RecordBatch; 2],
    [key, compared]: [usize; 2],
    join_type: JoinType,
    nulls_match: bool,
) -> Execution {
    println!("{join_type:?}, nulls match: {nulls_match}");
    let name = |column: usize| left.schema_ref().field(column).name().as_str();
    let columns =
        [(JoinSide::Right, "id"), (JoinSide::Left, "id"), (JoinSide::Left, name(compared))];
    let join = Join::new(join_type, &[(name(key), name(key))]).provided(&columns, |pairs| {
        let is_below = lt(pairs.column(1), pairs.column(0))?;
        // A NULL over a set bit, which must count as false.
        Ok(BooleanArray::new(is_below.values().clone(), pairs.column(2).logical_nulls()))
    });
    let join = if nulls_match { join.matching_nulls() } else { join };
    let run = setup.run(|plan| input(plan, left).join(input(plan, right), &join));
    let condition = |left: &Row, right: &Row| {
        (nulls_match || left[key] != Value::Null)
            && left[compared] != Value::Null
            && left[ID] < right[ID]
    };
    let (width, [left, right]) = (left.num_columns(), [left, right].map(rows_of));
    run.assert_rows(&oracle::join_where(&left, &right, width, &[key], join_type, condition));
    run
}

#[test]
fn every_type_heeds_a_condition_and_can_match_nulls() {
    let rng = &mut seeded_rng();
    for join_type in JOIN_TYPES.into_iter().filter(|&join_type| join_type != JoinType::NotIn) {
        for nulls_match in [false, true] {
            let (left, right) = (table(rng, 300, 200), table(rng, 900, 200));
            let key = [NUMBER, WORD, REAL][rng.usize(..3)];
            check_condition(
                &Setup::random(rng),
                [&left, &right],
                [key, NOTE],
                join_type,
                nulls_match,
            );
        }
    }
}

#[test]
fn a_condition_holds_across_the_chunks_of_a_hot_key() {
    // Only the first left rows have a partner, and only in some chunks.
    let left = keyed(20_004, 9, |_| Some(1)).slice(19_996, 8);
    let right = keyed(20_000, 9, |_| Some(1));
    for join_type in JOIN_TYPES.into_iter().filter(|&join_type| join_type != JoinType::NotIn) {
        assert!(check_condition(&TIGHT, [&left, &right], [1, 1], join_type, false).spilled());
    }
}

#[test]
fn every_type_joins_without_keys_or_under_a_guard() {
    let rng = &mut seeded_rng();
    let types = JOIN_TYPES.into_iter().filter(|&join_type| join_type != JoinType::NotIn);
    for (join_type, case) in types.flat_map(|kind| (0..4).map(move |case| (kind, case))) {
        let (has_condition, has_guard, keys) =
            (case > 0, rng.bool(), &[1][..usize::from(case == 3)]);
        // Some rows are longer than a batch, and some sides are empty.
        let mut side = |most_rows| {
            let (most_rows, note_bytes) =
                [(1, 9), (6, 12_000), (most_rows, 9), (most_rows, 200)][rng.usize(..4)];
            keyed(rng.usize(..=most_rows), note_bytes, |id| (id % 5 > 0).then_some(id % 7))
        };
        let (left, right) = (side(40), side(300));
        let (left, right) = if rng.bool() { (left, right) } else { (right, left) };
        println!("{join_type:?}, case {case}, guard: {has_guard}");

        let names = left.schema_ref().fields().iter().map(|field| field.name().as_str());
        let names: Vec<_> = names.collect();
        let mut join =
            Join::new(join_type, &[("key", "key")][..keys.len()]).keeping(&names, &names);
        if has_condition {
            let columns =
                [(JoinSide::Right, "key"), (JoinSide::Left, "note"), (JoinSide::Left, "id")];
            join = join.provided(&columns, |pairs| lt(pairs.column(2), pairs.column(0)));
        }
        let join = if has_guard { join.guarded_by("guard") } else { join };
        let setup = Setup::random(rng);
        let setup = Setup { spare_bytes: setup.spare_bytes + (512 << 10), ..setup };
        let run = setup.run(|plan| {
            let mut fields = left.schema().fields().to_vec();
            fields.push(Field::new("guard", DataType::Boolean, true).into());
            let guarded = input(plan, &left).map("guard", fields, |batch| {
                let guard = lt(batch.column(1), &Int64Array::new_scalar(4))?;
                Ok([batch.columns(), &[Arc::new(guard)]].concat())
            });
            guarded.join(input(plan, &right), &join)
        });
        let is_below = |one: &Value, other: &Value| matches!((one, other), (Value::Int(one), Value::Int(other)) if one < other);
        let condition = |left: &Row, right: &Row| {
            (!has_guard || is_below(&left[1], &Value::Int(4)))
                && (!has_condition || is_below(&left[ID], &right[1]))
        };
        let [left, right] = [&left, &right].map(rows_of);
        run.assert_rows(&oracle::join_where(&left, &right, 3, keys, join_type, condition));
    }
}

#[test]
fn a_join_without_keys_finishes_in_its_minimum() {
    let (few, many) = (keyed(20, 300, Some), keyed(2000, 300, |id| Some(id - 1990)));
    let columns = [(JoinSide::Left, "key"), (JoinSide::Right, "key")];
    let join = Join::new(JoinType::Full, &[("", ""); 0]).provided(&columns, |pairs| {
        arrow::compute::kernels::cmp::eq(pairs.column(0), pairs.column(1))
    });
    for (left, right, spills) in [(&few, &many, true), (&many, &few, false)] {
        let run = TIGHT.run(|plan| input(plan, left).join(input(plan, right), &join));
        run.assert_rows(&oracle::join(&rows_of(left), &rows_of(right), 3, &[1], JoinType::Full));
        assert!(run.spilled() || !spills);
    }
}

#[test]
fn a_condition_may_read_columns_that_the_result_lacks() {
    let table = keyed(400, 9, |id| Some(id / 2));
    let columns = [(JoinSide::Left, "id"), (JoinSide::Right, "id")];
    let join = Join::new(JoinType::Left, &[("key", "key")])
        .keeping(&["key"], &["key"])
        .provided(&columns, |pairs| lt(pairs.column(0), pairs.column(1)));
    let run = FORCED.run(|plan| input(plan, &table).join(input(plan, &table), &join));
    let row = |id: i128| {
        vec![Value::Int(id / 2), if id % 2 == 0 { Value::Int(id / 2) } else { Value::Null }]
    };
    run.assert_rows(&(0..400).map(row).collect::<Vec<_>>());
}

#[test]
fn a_build_side_ends_before_the_left_side_starts() {
    let (table, log) = (keyed(500, 9, Some), Arc::new(Lock::new(String::new())));
    let logged = |flow: Flow, letter: char| {
        let log = Arc::clone(&log);
        flow.inspect("log", move |batch| {
            let letter = if batch.is_some() { letter } else { letter.to_ascii_uppercase() };
            untracked(|| log.lock().push(letter));
            Ok(())
        })
    };
    let run = ROOMY.run(|plan| {
        let right = logged(input(plan, &table), 'r').build_side();
        let left = logged(input(plan, &table), 'l').aggregate(&["key"], &[])?;
        left.probe(right, &Join::new(JoinType::Semi, &[("key", "key")]))
    });
    let mut log: Vec<char> = log.lock().chars().collect();
    log.dedup();
    assert_eq!((log, run.rows.len()), (vec!['r', 'R', 'l', 'L'], 500));
}

#[test]
fn partitions_with_an_empty_side_keep_their_rows() {
    let (few, many) = (keyed(2, 9, |id| Some(id * 5000)), keyed(600, 9, Some));
    for join_type in JOIN_TYPES {
        for (left, right) in [(&few, &many), (&many, &few)] {
            assert!(check(&FORCED, left, right, &[1], join_type).spilled());
        }
        check(&FORCED, &many.slice(0, 0), &many, &[1], join_type);
        check(&FORCED, &many, &many.slice(0, 0), &[1], join_type);
    }
}

#[test]
fn not_in_heeds_one_null_in_any_partition() {
    let left = keyed(900, 9, |id| (id > 0).then_some(id + 5000));
    let right = keyed(2000, 9, |id| (id != 1234).then_some(id));
    let rows = |right: &RecordBatch| check(&FORCED, &left, right, &[1], JoinType::NotIn).rows.len();
    assert_eq!(
        [rows(&right), rows(&right.slice(0, 1234)), rows(&right.slice(0, 0))],
        [0, 899, 900]
    );
}

#[test]
fn a_partition_that_does_not_fit_is_split_again_unless_a_few_chunks_hold_it() {
    let left = keyed(1000, 9, |id| Some(id * 7));
    for (note_bytes, is_split) in [(400, false), (2000, true)] {
        for join_type in [JoinType::Inner, JoinType::Full] {
            let run = check(&TIGHT, &left, &keyed(5000, note_bytes, Some), &[1], join_type);
            assert_eq!(run.stage("hash_join probe").recursion_depth > 0, is_split);
        }
    }
}

#[test]
fn a_table_that_is_revoked_in_mid_probe_remembers_its_matches() {
    // The first probe rows meet tables in memory. Then the sort takes that memory.
    let (left, right) = (keyed(4000, 600, |id| Some(id * 2)), keyed(4000, 100, Some));
    let join = Join::new(JoinType::Full, &[("key", "key")]);
    let expected = oracle::join(&rows_of(&left), &rows_of(&right), 3, &[1], JoinType::Full);
    for drivers in [1, 3] {
        let run = Setup { drivers, spare_bytes: 1 << 20, ..TIGHT }.run(|plan| {
            input(plan, &left)
                .join(input(plan, &right), &join)?
                .sort(&[crate::SortKey::ascending("id")])
        });
        run.assert_rows(&expected);
        assert!(run.spilled());
    }
}

#[test]
fn only_the_columns_asked_for_are_given() {
    let table = keyed(700, 9, Some);
    let join = |left, right| {
        let join = Join::new(JoinType::Full, &[("key", "key")]).keeping(left, right);
        FORCED.run(|plan| input(plan, &table).join(input(plan, &table.slice(0, 300)), &join))
    };
    join(&[], &[]).assert_rows(&vec![Vec::new(); 700]);
    let keys = (0..700).map(|id| vec![if id < 300 { Value::Int(id) } else { Value::Null }]);
    join(&[], &["key"]).assert_rows(&keys.collect::<Vec<_>>());
}

#[test]
fn one_cte_feeds_both_sides_and_spills_once() {
    let table = keyed(5000, 300, |id| Some(id / 2));
    let run = Setup { drivers: 2, ..TIGHT }.run(|plan| {
        let [left, right] = input(plan, &table).share()?;
        left.join(right, &Join::new(JoinType::Inner, &[("key", "key")]))
    });
    run.assert_rows(&oracle::join(&rows_of(&table), &rows_of(&table), 3, &[1], JoinType::Inner));
    let sharing = run.profile.operators.iter().filter(|stage| stage.label.starts_with("cte"));
    let written_rows: u64 = sharing.map(|stage| stage.written_rows).sum();
    assert!((1..=5000).contains(&written_rows), "{written_rows}");
}

#[test]
fn operators_that_share_a_pipeline_revoke_each_other() {
    let rng = &mut seeded_rng();
    for _ in 0..8 {
        let table = table(rng, 2000, 1500);
        let (rows, on) = (rows_of(&table), [("number", "number")]);
        let run = Setup::random(rng).run(|plan| {
            let [first, second, third] = input(plan, &table).share()?;
            let third = third.filter(|batch| arrow::compute::is_not_null(batch.column(NOTE)));
            first
                .join(second, &Join::new(JoinType::Full, &on))?
                .join(third, &Join::new(JoinType::Semi, &on))?
                .aggregate(&["id"], &[crate::Aggregate::CountRows])
        });
        let third: Vec<Row> = rows.iter().filter(|row| row[NOTE] != Value::Null).cloned().collect();
        let pairs = oracle::join(&rows, &rows, 6, &[NUMBER], JoinType::Full);
        let kept = oracle::join(&pairs, &third, 6, &[NUMBER], JoinType::Semi);
        run.assert_rows(&oracle::aggregate(&kept, &[], &[ID], &[crate::Aggregate::CountRows]));
    }
}

#[test]
fn a_right_side_with_no_key_skips_the_left_side_where_that_cannot_matter() {
    let rng = &mut seeded_rng();
    let left = batch([("key", ints([1, 2, 3]))]);
    let nulls = batch([("key", Arc::new(Int64Array::new_null(2)))]);
    for (join_type, right) in
        JOIN_TYPES.into_iter().flat_map(|kind| [0, 2].map(|rows| (kind, nulls.slice(0, rows))))
    {
        let was_read = Arc::new(Lock::new(false));
        let run = Setup::random(rng).run(|plan| {
            let (built, was_read) = (input(plan, &right).build_side(), Arc::clone(&was_read));
            let watched = input(plan, &left).inspect("watch", move |_| {
                *was_read.lock() = true;
                Ok(())
            });
            let sorted = watched.aggregate(&["key"], &[])?.sort(&[SortKey::ascending("key")])?;
            sorted.probe(built, &Join::new(join_type, &[("key", "key")]))
        });
        run.assert_rows(&oracle::join(&rows_of(&left), &rows_of(&right), 1, &[0], join_type));
        let is_skipped = join_type.ignores_unmatched_left()
            || join_type == JoinType::NotIn && right.num_rows() > 0;
        assert_eq!(*was_read.lock(), !is_skipped, "{join_type:?}");
    }
}

/// Large enough for a build side of 1 MiB to be one table.
const PLANNED: Setup = Setup { memory_bytes: 16 << 20, ..ROOMY };

#[test]
fn integer_keys_match_whether_dense_sparse_narrow_or_wide() {
    let rng = &mut seeded_rng();
    // The last two outgrow 32 bits after the first batches.
    let spreads: [fn(i64) -> i64; 4] = [
        |id| id / 2 - 200,
        |id| (id / 2).wrapping_mul(0x5851_f42d_4c95_7f2d),
        |id| i64::from(i32::MAX) - 400 + id,
        |id| i64::from(i32::MIN) + 400 - id,
    ];
    for (join_type, spread) in JOIN_TYPES.into_iter().flat_map(|kind| spreads.map(|it| (kind, it)))
    {
        let left = keyed(500, 20, |id| (id % 50 > 0).then(|| spread(id * 3)));
        let right = keyed(900, 20, |id| (id % 7 > 0 || id < 7).then(|| spread(id)));
        let setup = if rng.bool() { PLANNED } else { Setup::random(rng) };
        check(&setup, &left, &right, &[1], join_type);
    }
}

#[test]
fn a_small_build_side_is_one_table_that_can_still_be_revoked() {
    let (left, right) =
        (keyed(3000, 2000, |id| Some(id / 2)), keyed(2000, 300, |id| Some(id % 1700)));
    let join = Join::new(JoinType::Full, &[("key", "key")]);
    let expected = oracle::join(&rows_of(&left), &rows_of(&right), 3, &[1], JoinType::Full);
    let (mut plan, mut spills) = (PLANNED.plan(), Vec::new());
    for revokes in [false, true] {
        let runtime = memweir::Runtime::builder().budget(256 << 20).build().unwrap();
        let (rows, least_bytes) = (Arc::new(Lock::new(Vec::new())), Arc::new(Lock::new(None)));
        let (sink, limit, host) = (Arc::clone(&rows), Arc::clone(&least_bytes), runtime.clone());
        input(&plan, &left).probe(input(&plan, &right).build_side(), &join).unwrap().for_each(
            move |batch| {
                untracked(|| sink.lock().extend(rows_of(&batch)));
                limit.lock().take().into_iter().for_each(|bytes| host.set_limit(bytes).unwrap());
                std::future::ready(Ok(()))
            },
        );
        *least_bytes.lock() = revokes.then(|| plan.minimum_bytes());
        let query = runtime.query("join").minimum(plan.minimum_bytes()).start().unwrap();
        let drivers = std::mem::replace(&mut plan, PLANNED.plan()).into_drivers(&query);
        futures::executor::block_on(futures::future::try_join_all(drivers)).unwrap();
        assert_same_rows(&rows.lock(), &expected);
        let stages = query.profile().operators;
        let probe = stages.iter().find(|stage| stage.label == "hash_join probe").unwrap();
        spills.push(probe.written_rows > 2000);
    }
    assert_eq!(spills, [false, true]);
}

#[test]
fn dense_keys_are_partitioned_by_page_in_memory_and_on_disk() {
    let (left, right) = (keyed(3000, 9, |id| Some(id * 37)), keyed(40_000, 9, |id| Some(id * 8)));
    let setup = Setup { memory_bytes: 8 << 20, drivers: 1, ..ROOMY };
    assert!(!check(&setup, &left, &right, &[1], JoinType::Left).spilled());
    let setup = Setup { spare_bytes: 700 << 10, ..setup };
    let wide = keyed(60_000, 30, |id| Some(id * 8));
    assert!(check(&setup, &left, &wide, &[1], JoinType::Inner).spilled());
}
