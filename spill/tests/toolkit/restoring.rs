//! Reading partitions back, with the toolkit splitting those that do not fit.

use std::collections::HashMap;

use futures::executor::block_on;
use memweir_spill::{Partition, Partitioner, Record};
use memweir_tracker::untracked;

use crate::support::{KIB, MIB, Rig, SCRATCH_BYTES, add_body, new_driver, small_layout};

#[test]
fn parts_fit_or_have_one_hot_key_and_no_key_is_in_two() {
    let (rig, layout) = (Rig::new(MIB), small_layout());
    let task = rig.limited_task(256 * KIB);
    let mut driver = new_driver(&task);
    let held = (SCRATCH_BYTES, layout.workspace_bytes() + layout.reader_bytes());
    let make = |context: &_| Partitioner::new(context, layout);
    add_body(&mut driver, &task, held, make, async |_, partitioner| {
        for row in 0..40_000u32 {
            let key = (if row % 2 == 0 { 0 } else { row % 10_000 }).to_le_bytes();
            partitioner.push_by_key([Record { key: &key, value: &[0; 30] }].into_iter()).await?;
        }
        let (mut parts, mut seen) = (partitioner.restore()?, HashMap::new());
        while let Some(mut part) = parts.next(|part: &Partition| 4 * part.bytes()).await? {
            let mut counts = HashMap::<_, usize>::new();
            while let Some(block) = part.next_block().await? {
                untracked(|| {
                    block
                        .records()
                        .for_each(|row| *counts.entry(row.key.to_vec()).or_default() += 1)
                });
            }
            assert!(counts.len() < 10 || counts.values().sum::<usize>() * 36 * 4 < 256 * KIB);
            for (key, count) in counts {
                assert_eq!(count, if key == [0; 4] { 20_000 } else { 4 });
                assert!(untracked(|| seen.insert(key, count)).is_none());
            }
        }
        assert_eq!(seen.len(), 5001);
        Ok(())
    });
    block_on(driver).unwrap();
    assert!(task.profile().operators[0].recursion_depth >= 2);
    rig.assert_clean(task);
}
