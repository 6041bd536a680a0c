//! Runs a plan on tokio under a budget, and checks that it gives everything back.

use std::sync::Arc;

use arrow::array::RecordBatch;
use fastrand::Rng;
use memweir::spill::{OperatorProfile, SpillStore, TaskProfile};
use memweir::{Error, Runtime, untracked};

use super::data::{Row, rows_of};
use crate::error::Result;
use crate::{Flow, Plan, Resources};
use memweir::Lock;

#[derive(Clone, Debug)]
pub struct Setup {
    pub drivers: usize,
    /// What the plan is sized for.
    pub memory_bytes: usize,
    /// The budget is this much above the plan's minimum.
    pub spare_bytes: usize,
    pub force_spill: bool,
    pub hash_mask: u64,
    pub spill_quota_bytes: u64,
    pub store: Option<SpillStore>,
}

/// One driver with the tiniest blocks, and not a byte more than its minimum.
pub const TIGHT: Setup = Setup {
    drivers: 1,
    memory_bytes: 0,
    spare_bytes: 0,
    force_spill: false,
    hash_mask: u64::MAX,
    spill_quota_bytes: u64::MAX,
    store: None,
};
pub const FORCED: Setup = Setup { drivers: 2, force_spill: true, ..TIGHT };
pub const ROOMY: Setup = Setup { drivers: 2, spare_bytes: 256 << 20, ..TIGHT };

#[derive(Debug)]
pub struct Execution {
    pub rows: Vec<Row>,
    pub profile: TaskProfile,
    pub budget_bytes: usize,
}

#[derive(Debug)]
pub struct Failure {
    /// The variants that it is made of, as in `Spill(Corrupt`.
    pub kind: String,
    pub message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = format!("{error:?}").chars().take_while(|&char| char != ' ').collect();
        Self { kind, message: error.to_string() }
    }
}

impl Setup {
    pub fn random(rng: &mut Rng) -> Self {
        let setup = Self {
            drivers: rng.usize(1..=4),
            memory_bytes: [0, 0, 0, 4 << 20][rng.usize(..4)],
            spare_bytes: [0, rng.usize(..64 << 10), rng.usize(..512 << 10), 8 << 20]
                [rng.usize(..4)],
            force_spill: rng.u8(..4) == 0,
            hash_mask: if rng.u8(..4) == 0 { 3 } else { u64::MAX },
            ..TIGHT
        };
        println!("{setup:?}");
        setup
    }

    pub fn plan(&self) -> Plan {
        let mut resources = Resources::new(self.drivers, self.memory_bytes);
        resources.hash_mask = self.hash_mask;
        Plan::new(resources)
    }

    #[track_caller]
    pub fn run(&self, build: impl FnOnce(&Plan) -> Result<Flow>) -> Execution {
        match self.try_run(build) {
            Ok(run) => run,
            Err(error) => panic!("{self:?} failed: {error:?}"),
        }
    }

    pub fn try_run(&self, build: impl FnOnce(&Plan) -> Result<Flow>) -> Result<Execution, Failure> {
        let (plan, rows) = (self.plan(), Arc::new(Lock::new(Vec::new())));
        let sink = Arc::clone(&rows);
        build(&plan).map_err(Error::from)?.for_each(move |batch| {
            untracked(|| sink.lock().extend(rows_of(&batch)));
            std::future::ready(Ok(()))
        });
        let budget_bytes = plan.minimum_bytes() + self.spare_bytes;
        let profile = self.execute(plan, || ())?;
        Ok(Execution { rows: std::mem::take(&mut rows.lock()), profile, budget_bytes })
    }

    /// Runs a plan whose flows have all been ended. `finish` lets go of what its result holds.
    pub fn execute(&self, plan: Plan, finish: impl FnOnce()) -> Result<TaskProfile, Failure> {
        let mut builder = Runtime::builder().budget(plan.minimum_bytes() + self.spare_bytes);
        if let Some(store) = &self.store {
            builder = builder.spill_store(store.clone());
        }
        let runtime = builder.force_spill(self.force_spill).build().unwrap();
        let query = runtime.query("test").minimum(plan.minimum_bytes());
        let query = query.spill_quota(self.spill_quota_bytes).start().unwrap();

        let executor = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(self.drivers)
            .build()
            .unwrap();
        let drivers = plan.into_drivers(&query).into_iter().map(|driver| executor.spawn(driver));
        let results = futures::executor::block_on(futures::future::join_all(drivers));
        let result = results.into_iter().try_for_each(|result| result.expect("a driver panicked"));
        let profile = query.profile();
        drop((executor, query));
        finish();

        let store = runtime.spill_store().unwrap();
        store.wait_idle();
        assert_eq!(store.used_bytes(), 0, "spill space is left");
        assert_eq!(runtime.snapshot().reserved_bytes, 0, "reservations are left");
        // An error is charged to the task that made it, so only a description of it is kept.
        let result = result.map_err(Failure::from);
        assert_eq!(runtime.used_bytes(), 0, "memory is left: {:?}", runtime.snapshot());
        result.map(|()| profile)
    }
}

impl Execution {
    pub fn stage(&self, label: &str) -> &OperatorProfile {
        self.profile.operators.iter().find(|stage| stage.label == label).expect(label)
    }

    pub fn spilled(&self) -> bool {
        self.profile.spill_written_bytes > 0
    }

    /// Asserts that it gave these rows, in any order.
    #[track_caller]
    pub fn assert_rows(&self, expected: &[Row]) {
        assert_same_rows(&self.rows, expected);
    }
}

#[track_caller]
pub fn assert_same_rows(actual: &[Row], expected: &[Row]) {
    let [actual, expected] = [actual, expected].map(|rows| {
        let mut rows: Vec<&Row> = rows.iter().collect();
        rows.sort_unstable();
        rows
    });
    let difference = actual.iter().zip(&expected).find(|(actual, expected)| actual != expected);
    assert!(
        difference.is_none() && actual.len() == expected.len(),
        "{} rows for {}; the first that differs, and the right one: {:.600}",
        actual.len(),
        expected.len(),
        format!("{difference:?}"),
    );
}

/// A flow of `batch`, in uneven slices so that no column starts at the start of its buffer.
pub fn input(plan: &Plan, batch: &RecordBatch) -> Flow {
    let (mut slices, mut start) = (vec![batch.slice(0, 0)], 0);
    for rows in [3, 1, 301, 77].into_iter().cycle() {
        let rows = rows.min(batch.num_rows() - start);
        if rows == 0 {
            break;
        }
        slices.push(batch.slice(start, rows));
        start += rows;
    }
    plan.batches(batch.schema(), slices)
}
