//! A failing disk gives a typed error and never wrong rows, and the next query works.

use memweir::spill::{SpillConfig, SpillFaults, SpillStore, WriteFault};

use super::data::*;
use super::harness::*;
use super::limits::QUERIES;

/// Runs each query with a fault at each block in turn, until the fault comes too late to be met.
fn strike_each_block(
    kind: &str,
    blocks: fn(&SpillFaults) -> usize,
    strike: impl Fn(&SpillFaults, usize),
) {
    let (faults, table) = (SpillFaults::new(), keyed(150, 150, |id| Some(id * 7 % 100)));
    let store = SpillStore::open_with_faults(SpillConfig::default(), &faults).unwrap();
    let setup = Setup { drivers: 1, store: Some(store), ..FORCED };
    for (number, query) in QUERIES.into_iter().enumerate() {
        let expected = ROOMY.run(|plan| query(plan, &table)).rows;
        for nth in 0.. {
            let before = blocks(&faults);
            strike(&faults, nth);
            let result = setup.try_run(|plan| query(plan, &table));
            faults.clear();
            if blocks(&faults) - before <= nth {
                assert!(nth > 0, "query {number} did not spill");
                result.unwrap().assert_rows(&expected);
                break;
            }
            assert_eq!(result.map(drop).unwrap_err().kind, kind, "query {number}, block {nth}");
        }
    }
}

#[test]
fn a_full_disk_at_each_write() {
    strike_each_block("Spill(DiskFull", SpillFaults::writes, |faults, nth| {
        faults.fail_write(nth, WriteFault::DiskFull)
    });
}

#[test]
fn a_flipped_bit_in_each_block() {
    strike_each_block("Spill(Corrupt", SpillFaults::writes, SpillFaults::flip_bit);
}

#[test]
fn a_failure_of_each_read() {
    strike_each_block("Spill(Io", SpillFaults::reads, SpillFaults::fail_read);
}

#[test]
fn a_truncation_of_each_block() {
    strike_each_block("Spill(Corrupt", SpillFaults::reads, SpillFaults::truncate_read);
}

#[test]
fn a_quota_that_is_reached_at_each_write() {
    let table = keyed(150, 150, |id| Some(id * 7 % 100));
    let store = SpillStore::open(SpillConfig::default()).unwrap();
    for query in QUERIES {
        let expected = ROOMY.run(|plan| query(plan, &table)).rows;
        for pages in 0.. {
            let setup =
                Setup { spill_quota_bytes: pages * 4096, store: Some(store.clone()), ..FORCED };
            match setup.try_run(|plan| query(plan, &table)) {
                Ok(run) => {
                    assert!(pages > 0);
                    run.assert_rows(&expected);
                    break;
                }
                Err(failure) => assert_eq!(failure.kind, "Spill(QuotaExceeded"),
            }
        }
    }
}
