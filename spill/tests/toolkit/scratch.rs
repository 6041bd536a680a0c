//! An operator whose spill needs memory in proportion to its state.

use futures::executor::block_on;
use memweir_arena::PodArray;
use memweir_spill::{Error, OperatorContext, Spillable, Task};
use memweir_tracker::Lock;

use crate::support::{KIB, MIB, Rig, SCRATCH_BYTES, add_body, new_driver};

const PIECE_BYTES: usize = 16 * KIB;

/// Copies all of its state when it spills.
#[derive(Default)]
struct Pieces(Lock<Vec<Vec<u8>>>);

impl Spillable for Pieces {
    fn revocable_bytes(&self) -> usize {
        self.0.lock().len() * PIECE_BYTES
    }

    async fn spill(&self, _: &OperatorContext, _: usize) -> Result<(), Error> {
        let pieces = std::mem::take(&mut *self.0.lock());
        let copy = |_| PodArray::<u8>::try_with_capacity(PIECE_BYTES);
        Ok(pieces.iter().map(copy).collect::<Result<Vec<_>, _>>().map(drop)?)
    }
}

fn run(task: &Task, ratio: f64) -> Result<(), Error> {
    let mut driver = new_driver(task);
    let make = |context: &OperatorContext| {
        context.set_scratch_ratio(ratio);
        Pieces::default()
    };
    add_body(&mut driver, task, (SCRATCH_BYTES, 8 * KIB), make, async |context, pieces| {
        for _ in 0..500 {
            let _room = context.reserve(|| PIECE_BYTES + 4 * KIB).await?;
            pieces.0.lock().push(vec![0; PIECE_BYTES]);
        }
        Ok(())
    });
    block_on(driver)
}

#[test]
fn scratch_that_is_declared_is_there_at_every_limit() {
    let rig = Rig::new(8 * MIB);
    for limit_bytes in (200 * KIB..2 * MIB).step_by(37 * KIB) {
        let task = rig.limited_task(limit_bytes);
        run(&task, 1.0).unwrap();
        assert!(task.profile().operators[0].revocations > 0 && task.peak_bytes() <= limit_bytes);
        rig.assert_clean(task);
    }
}

#[test]
fn scratch_that_is_not_declared_is_blamed_on_the_workspace() {
    let rig = Rig::new(8 * MIB);
    let error = run(&rig.limited_task(MIB), 0.0).unwrap_err();
    let message = error.to_string();
    assert!(matches!(error, Error::Workspace { workspace_bytes: 8192, .. }), "{message}");
    assert!(message.starts_with("operator \"body\" needed more than its workspace"), "{message}");
    assert!(!message.contains("raise"), "{message}");
}
