//! A backlog is written once, and every reader sees all of it.

use std::sync::Arc;

use futures::executor::block_on;
use memweir_spill::{Backlog, Block, OperatorContext, Partition, Record, RowLayout, Spillable};
use memweir_testing::seeded_rng;

use crate::support::*;

#[test]
fn readers_at_different_speeds_see_every_row_of_a_backlog_spilled_in_mid_read() {
    let (mut rng, rig) = (seeded_rng(), Rig::new(16 * MIB));
    for _ in 0..20 {
        let count = rng.usize(1..2000);
        let (task, rows) = (rig.task(), numbered_rows(&mut rng, count, 100));
        let (context, backlog) = (OperatorContext::new(&task.stage("cte")), Backlog::default());
        // A segment may start out partly on disk.
        let (early, late) = rows.split_at(rng.usize(..count));
        let mut segment = task.in_scope(|| partition_of(early));
        if rng.bool() {
            segment.spill(&context).unwrap();
        }
        segment.merge(task.in_scope(|| partition_of(late)));
        let blocks = segment.blocks();
        backlog.append(vec![segment]);
        assert!(backlog.reader(1, &context, 0).is_none());

        let reader =
            |_| (backlog.reader(0, &context, rng.usize(..64 * KIB)).unwrap(), Output::default());
        let mut readers: Vec<_> = (0..3).map(reader).collect();
        while !readers.is_empty() {
            if rng.usize(..blocks) == 0 {
                block_on(backlog.spill(&context, 1)).unwrap();
            }
            let index = rng.usize(..readers.len()).min(rng.usize(..readers.len()));
            match block_on(readers[index].0.next_block()).unwrap() {
                Some(block) => readers[index].1.add(&block),
                None => assert!(readers.remove(index).1.take() == *rows),
            }
        }
        block_on(backlog.spill(&context, 1)).unwrap();
        block_on(context.drain(0)).unwrap();
        let profile = task.profile().operators.remove(0);
        assert_eq!(
            (profile.written_rows, profile.spill.written_blocks),
            (count as u64, blocks as u64)
        );
        drop(readers);
        drop((backlog, context));
        rig.assert_clean(task);
    }
}

#[test]
fn only_clones_that_report_share_the_revocable_bytes() {
    let (backlog, segment) =
        (Backlog::default(), partition_of(&numbered_rows(&mut seeded_rng(), 500, 0)));
    let bytes = segment.resident_bytes();
    backlog.append(vec![segment]);
    let (first, second) = (Arc::new(backlog.clone()), backlog.clone());
    assert_eq!(first.revocable_bytes(), bytes);
    assert_eq!((second.revocable_bytes(), first.revocable_bytes()), (bytes / 2, bytes / 2));
    drop(second);
    assert_eq!(first.revocable_bytes(), bytes);
}

#[test]
fn a_block_that_is_read_from_memory_keeps_its_layout() {
    let rig = Rig::new(MIB);
    let context = OperatorContext::new(&rig.task().stage("cte"));
    let (layout, record) = (RowLayout::new(Some(3), Some(1)), Record { key: b"fig", value: b"7" });
    let mut block = Block::try_with_capacity(4096).unwrap().with_layout(layout);
    assert!(block.push_record(record));
    let (mut segment, backlog) = (Partition::default(), Backlog::default());
    segment.push(block, 1);
    backlog.append(vec![segment]);
    let copy = block_on(backlog.reader(0, &context, 0).unwrap().next_block()).unwrap().unwrap();
    assert!(copy.records().eq([record]));
}
