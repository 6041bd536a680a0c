//! Seeds, injected failures, and a limit that leaves exactly the room a container asked for.

use fastrand::Rng;
use memweir_alloc::faults::{FaultGuard, fail_allocation};
use memweir_arena::{KeyHasher, MemoryError, PodArray};
use memweir_testing::seeded_rng;
use memweir_tracker::{MemoryManager, Task, TaskKind};

const LIMIT_BYTES: usize = 4 << 30;
const SMALL_BLOCK_SLACK_BYTES: usize = 24 << 10;

/// One run of a test's script, in a query of its own.
pub struct Trial {
    pub rng: Rng,
    query: Task,
    fault: FaultGuard,
    _manager: MemoryManager,
}

impl Trial {
    fn run(rng: Rng, failing_allocation: usize, script: impl FnOnce(&mut Self)) -> bool {
        let manager = MemoryManager::with_budget(4 * LIMIT_BYTES).unwrap();
        let query = manager.task(TaskKind::Query, "trial").limit(LIMIT_BYTES).start().unwrap();
        let fault = fail_allocation(failing_allocation);
        let mut trial = Self { rng, query, fault, _manager: manager };
        script(&mut trial);
        trial.assert_charged(0);
        trial.fault.fired()
    }

    /// Runs `script` with no failure.
    pub fn once(script: impl FnOnce(&mut Self)) {
        assert!(!Self::run(seeded_rng(), u32::MAX as usize, script));
    }

    /// Runs `script` with its first allocation failing, then its second, and so on to its last.
    pub fn at_every_failure(script: impl Fn(&mut Self)) {
        let rng = seeded_rng();
        let points = (0..).take_while(|&nth| Self::run(rng.clone(), nth, &script)).count();
        assert!(points > 0, "the script allocates nothing");
    }

    /// Runs `work` in the query, with just `room_bytes` left under its limit. A twin that grows
    /// inside it must do so `untracked`.
    pub fn with_room<R>(&self, room_bytes: usize, work: impl FnOnce() -> R) -> R {
        let ballast = (LIMIT_BYTES - self.query.used_bytes()).saturating_sub(room_bytes);
        self.query.consume(ballast);
        let result = self.query.in_scope(work);
        self.query.release(ballast);
        result
    }

    /// Runs `work`, which must fit in `bound_bytes`. `None` means that it met the injected failure.
    #[track_caller]
    pub fn grow<R>(
        &self,
        bound_bytes: usize,
        work: impl FnOnce() -> Result<R, MemoryError>,
    ) -> Option<R> {
        let had_fired = self.fault.fired();
        let result = self.with_room(bound_bytes, work);
        match (result, self.fault.fired() && !had_fired) {
            (Ok(_), true) => panic!("a refusal was swallowed"),
            (Err(error), false) => panic!("{bound_bytes} bytes were not enough: {error}"),
            (result, _) => result.ok(),
        }
    }

    /// Checks a container's own figure, which may be a little high for each of its small blocks.
    #[track_caller]
    pub fn assert_charged(&self, allocated_bytes: usize) {
        let used_bytes = self.query.used_bytes();
        let least_bytes =
            allocated_bytes.saturating_sub(SMALL_BLOCK_SLACK_BYTES).max(allocated_bytes.min(1));
        assert!(
            (least_bytes..=allocated_bytes).contains(&used_bytes),
            "{used_bytes} bytes are charged, not {allocated_bytes}"
        );
    }

    pub fn hasher(&mut self) -> KeyHasher {
        KeyHasher::with_seed(self.rng.u64(..))
    }

    /// A number up to `max`, with every order of magnitude about as likely.
    pub fn size(&mut self, max: usize) -> usize {
        let shift = self.rng.u32(..=max.ilog2());
        self.rng.usize(..=max >> shift)
    }

    /// A key that is mostly zeros, so that many differ in one byte or only in length.
    pub fn key(&mut self) -> Vec<u8> {
        let mut key = vec![0; self.rng.usize(..=40)];
        if let Some(byte) = self.rng.choice(&mut key) {
            *byte = self.rng.u8(..4);
        }
        key
    }
}

#[test]
fn a_trial_notices_a_bound_that_is_one_byte_short() {
    Trial::once(|trial| {
        let mut array = PodArray::<u8>::new();
        for additional in [4096, 100_000] {
            trial.grow(usize::MAX, || array.try_resize(additional, 0)).unwrap();
            let additional = array.capacity() - array.len() + 1;
            let bound = array.bytes_to_add(additional);
            let refused = trial.with_room(bound - 1, || array.try_reserve(additional));
            assert!(matches!(refused, Err(MemoryError::LimitExceeded(_))), "{refused:?}");
            trial.grow(bound, || array.try_reserve(additional)).unwrap();
        }
    });
}
