//! Aggregation and the set operations against the oracle.

mod functions;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Decimal128Array, Float64Array};
use arrow::datatypes::DataType;
use fastrand::Rng;
use futures::StreamExt;
use memweir_testing::seeded_rng;

use super::data::*;
use super::harness::*;
use super::oracle::{self, canonical_rows};
use crate::Aggregate::{self, *};
use crate::WindowFunction;

fn some_functions(rng: &mut Rng) -> Vec<Aggregate> {
    let mut functions = vec![CountRows, Count("note".into())];
    for column in ["amount", "real"] {
        functions.extend([Sum, Avg, Min, Max].map(|function| function(column.into())));
    }
    functions.extend([Min("note".into()), Max("note".into()), Max("word".into())]);
    rng.shuffle(&mut functions);
    functions.truncate(rng.usize(1..=functions.len()));
    functions
}

fn some_keys(rng: &mut Rng) -> &'static [usize] {
    [&[][..], &[REAL], &[NUMBER], &[WORD, NUMBER, REAL], &[NOTE, WORD], &[ID], &[WORD], &[NOTE]]
        [rng.usize(..8)]
}

fn check_random(distinct_columns: &[usize], is_staged: bool) {
    let rng = &mut seeded_rng();
    for _ in 0..12 {
        let (table, keys, mut functions) =
            (any_table(rng, 2000, 4), some_keys(rng), some_functions(rng));
        for name in names(distinct_columns).into_iter().take(rng.usize(1..4)) {
            functions.insert(rng.usize(..=functions.len()), CountDistinct(name.into()));
        }
        println!("{} rows by {keys:?}: {functions:?}", table.num_rows());
        let run = Setup::random(rng).run(|plan| match is_staged {
            true => input(plan, &table).aggregate_in_stages(&names(keys), &functions, Ok),
            false => input(plan, &table).aggregate(&names(keys), &functions),
        });
        let expected = oracle::aggregate(&rows_of(&table), &COLUMNS, keys, &functions);
        assert_same_rows(&canonical_rows(&run.rows), &expected);
    }
}

#[test]
fn every_function_agrees_with_the_oracle() {
    check_random(&[], false);
}

#[test]
fn distinct_counts_agree_with_the_oracle() {
    check_random(&[REAL, WORD, NUMBER], false);
}

#[test]
fn two_stages_agree_with_the_oracle() {
    check_random(&[], true);
}

#[test]
fn grouping_sets_agree_with_aggregating_each_set_s_copies() {
    let rng = &mut seeded_rng();
    for round in 0..8 {
        let (table, keys) = (any_table(rng, 800, 20), names(some_keys(rng)));
        let mut functions = some_functions(rng);
        functions.extend((round % 4 == 0).then(|| CountDistinct("word".into())));
        let sets: Vec<Vec<bool>> = (0..3)
            .map(|set| keys.iter().map(|_| set == round % 4 || rng.bool()).collect())
            .collect();
        let expected = ROOMY.run(|plan| {
            let copies = input(plan, &table).expand_grouping_sets(&keys, sets.clone())?;
            let schema = Arc::clone(copies.schema());
            let added = schema.fields()[COLUMNS.len()..].iter().map(|it| it.name().as_str());
            copies.aggregate(&added.collect::<Vec<_>>(), &functions)
        });
        let run = Setup::random(rng)
            .run(|plan| input(plan, &table).aggregate_grouping_sets(&keys, sets, &functions));
        assert_same_rows(&canonical_rows(&run.rows), &canonical_rows(&expected.rows));
    }
}

#[test]
fn runs_of_equal_keys_are_aggregated_with_and_without_a_table() {
    // The runs fill the table without reducing further, so the later ones pass it by.
    let table = keyed(12_000, 6, |id| (id % 1000 > 3).then_some(id / 4 % 2500));
    let functions = [CountRows, Sum("id".into()), Count("key".into()), Min("note".into())];
    let expected = oracle::aggregate(&rows_of(&table), &["id", "key", "note"], &[1], &functions);
    TIGHT.run(|plan| input(plan, &table).aggregate(&["key"], &functions)).assert_rows(&expected);
    TIGHT
        .run(|plan| input(plan, &table).aggregate_in_stages(&["key"], &functions, Ok))
        .assert_rows(&expected);
}

#[test]
fn the_extremes_of_views_are_found_among_equal_prefixes() {
    let rng = &mut seeded_rng();
    for _ in 0..10 {
        let word = |rng: &mut Rng| -> String {
            (0..rng.usize(1..16)).map(|_| ['\0', 'a', 'é'][rng.usize(..3)]).collect()
        };
        let words = texts((0..500).map(|_| (rng.u8(..4) > 0).then(|| word(rng))));
        let table = batch([("word", arrow::compute::cast(&words, &DataType::Utf8View).unwrap())]);
        let functions = [Min("word".into()), Max("word".into())];
        let expected = oracle::aggregate(&rows_of(&table), &["word"], &[], &functions);
        TIGHT.run(|plan| input(plan, &table).aggregate(&[], &functions)).assert_rows(&expected);
    }
}

#[test]
fn set_operations_agree_with_the_oracle() {
    let rng = &mut seeded_rng();
    for operation in [0, 1, 2].repeat(4) {
        let (tables, columns) = ([(); 2].map(|()| any_table(rng, 2000, 20)), [NUMBER, WORD, REAL]);
        let run = Setup::random(rng).run(|plan| {
            let [left, right] =
                tables.each_ref().map(|table| input(plan, table).select(&names(&columns)));
            match operation {
                0 => left?.distinct(),
                1 => left?.intersect(right?),
                _ => left?.except(right?),
            }
        });
        let [left, right] = tables.map(|table| {
            BTreeSet::from_iter(oracle::groups(&rows_of(&table), &columns).into_keys())
        });
        let is_kept = |row: &Row| operation == 0 || right.contains(row) == (operation == 1);
        assert_same_rows(
            &canonical_rows(&run.rows),
            &left.into_iter().filter(is_kept).collect::<Vec<_>>(),
        );
    }
}

#[test]
fn distinct_of_no_columns_invents_no_row() {
    for rows in [0, 500] {
        let run = TIGHT.run(|plan| input(plan, &keyed(rows, 1, Some)).select(&[""; 0])?.distinct());
        assert_eq!(run.rows.len(), rows.min(1));
    }
}

/// Every group comes twice, far apart, so that its parts meet only after a spill.
fn check_large(setup: Setup, groups: usize) -> Execution {
    let half = keyed(groups, 700, |id| (id % 5 > 0).then_some(id % 7));
    let table = arrow::compute::concat_batches(&half.schema(), [&half, &half]).unwrap();
    let functions = [CountRows, Sum("id".into())];
    let run = setup.run(|plan| input(plan, &table).aggregate(&["note", "key"], &functions));
    run.assert_rows(&oracle::aggregate(&rows_of(&table), &["id"], &[2, 1], &functions));
    run
}

#[test]
fn a_partition_that_does_not_fit_is_split_again() {
    let run = check_large(TIGHT, 5000);
    assert!(run.stage("aggregate").spilled());
    assert!(run.stage("aggregate merge").recursion_depth > 0);
}

#[test]
fn the_parts_of_a_split_are_written_only_if_they_are_revoked() {
    // A table of these groups takes many times what their records do.
    let table = batch([("key", ints(0..20_000))]);
    let functions = vec![Avg("key".into()); 4];
    let run = Setup { spare_bytes: 128 << 10, ..TIGHT }
        .run(|plan| input(plan, &table).aggregate(&["key"], &functions));
    run.assert_rows(&oracle::aggregate(&rows_of(&table), &["key"], &[0], &functions));
    let merge = run.stage("aggregate merge");
    assert!(merge.recursion_depth > 0 && merge.written_rows < 20_000, "{merge:?}");
}

#[test]
fn keys_that_will_not_split_are_merged_from_sorted_runs() {
    let run = check_large(Setup { hash_mask: 3, ..TIGHT }, 3000);
    assert!(!run.stage("aggregate merge").sort_time.is_zero());
}

#[test]
fn tables_that_were_never_emptied_give_few_batches() {
    let table = keyed(20_000, 20, |id| Some(id % 3000));
    let functions = [CountRows, Sum("id".into()), Max("note".into())];
    let expected = oracle::aggregate(&rows_of(&table), &["id", "key", "note"], &[1], &functions);
    for drivers in [1, 3] {
        // Each driver has 256 hash partitions, which are far more than these groups fill.
        let setup = Setup { drivers, memory_bytes: 256 << 20, ..ROOMY };
        let batches = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&batches);
        let run = setup.run(|plan| {
            Ok(input(plan, &table).aggregate(&["key"], &functions)?.inspect(
                "count",
                move |batch| {
                    counter.fetch_add(batch.iter().len(), Relaxed);
                    Ok(())
                },
            ))
        });
        run.assert_rows(&expected);
        assert!(batches.load(Relaxed) <= 16);
    }
}

#[test]
fn one_driver_that_empties_its_table_makes_all_partition_by_hash() {
    let (few, many) = (keyed(300, 20, Some), keyed(3000, 20, Some));
    let whole = arrow::compute::concat_batches(&few.schema(), [&few, &many]).unwrap();
    let expected = oracle::aggregate(&rows_of(&whole), &["id"], &[1], &[CountRows]);
    for setup in [ROOMY, TIGHT] {
        let streams = [&few, &many].map(|table| futures::stream::iter([Ok(table.clone())]).boxed());
        setup
            .run(|plan| {
                plan.streams(few.schema(), streams.into()).aggregate(&["key"], &[CountRows])
            })
            .assert_rows(&expected);
    }
}

#[test]
fn a_sum_overflows_by_its_total_and_not_by_its_order() {
    const LARGEST: i128 = 10i128.pow(38) - 1;
    let rng = &mut seeded_rng();
    for (last, round) in [0, 1].into_iter().flat_map(|last| (0..3).map(move |round| (last, round)))
    {
        let mut values = [vec![LARGEST; 301], vec![-LARGEST; 300], vec![last]].concat();
        if round > 0 {
            rng.shuffle(&mut values);
        }
        let values = Decimal128Array::from(values).with_precision_and_scale(38, 0).unwrap();
        let table = batch([("key", ints([7; 602])), ("value", Arc::new(values))]);
        let setup = Setup::random(rng);
        let sums = [
            setup.try_run(|plan| input(plan, &table).aggregate(&["key"], &[Sum("value".into())])),
            setup.try_run(|plan| {
                input(plan, &table).window(&["key"], &[], &[WindowFunction::Sum("value".into())])
            }),
        ];
        for sum in sums {
            match last {
                0 => assert_eq!(sum.unwrap().rows[0].last(), Some(&Value::Int(LARGEST))),
                _ => assert_eq!(sum.unwrap_err().kind, "Operator(SumOverflow"),
            }
        }
    }
}

#[test]
fn a_float_key_comes_out_as_it_went_in() {
    let reals = [-0.0, f64::from_bits(0xfff8_0000_0000_0123)];
    let table = batch([("real", Arc::new(Float64Array::from(reals.repeat(400))))]);
    let functions = [Min("real".into()), Max("real".into())];
    let expected = reals.map(|real| vec![Value::float(real); 3]);
    FORCED.run(|plan| input(plan, &table).aggregate(&["real"], &functions)).assert_rows(&expected);
    FORCED
        .run(|plan| input(plan, &table).aggregate_in_stages(&["real"], &functions, Ok))
        .assert_rows(&expected);
}

#[test]
fn pre_aggregation_with_no_keys_goes_on_after_a_huge_row() {
    let table = keyed(6, 200_000, Some);
    let functions = [CountRows, Max("note".into())];
    let run = Setup { drivers: 1, ..ROOMY }
        .run(|plan| input(plan, &table).aggregate_in_stages(&[], &functions, Ok));
    run.assert_rows(&oracle::aggregate(&rows_of(&table), &["id", "key", "note"], &[], &functions));
}
