//! Reads ahead for a merge that cannot afford a second buffer for every run.
//!
//! The run whose block ends in the least key is the next to need one. So a few spare buffers,
//! given to the runs in that order, keep the disk ahead of the merge.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::task::{Context, Poll, ready};

use super::prefix::{Prefix, prefix_of};
use super::run_reader::RunReader;
use crate::error::Error;
use crate::storage::Block;

#[derive(Debug, Default)]
enum Ahead {
    #[default]
    Nothing,
    Reading,
    Read(Option<Block>),
}

#[derive(Debug)]
pub(super) struct Forecast {
    is_on: bool,
    spare_buffers: usize,
    /// For each run: how many blocks it has given, and its next one.
    runs: Vec<(usize, Ahead)>,
    /// The last key of a run's block, with the run and its count of blocks then.
    due: BinaryHeap<Reverse<(Prefix, usize, usize)>>,
}

impl Forecast {
    pub(super) fn new(runs: usize, spare_buffers: usize) -> Self {
        let runs = std::iter::repeat_with(Default::default).take(runs).collect();
        Self { is_on: spare_buffers > 0, spare_buffers, runs, due: BinaryHeap::new() }
    }

    /// The next block of `run`, whose own block has run out.
    pub(super) fn poll_next(
        &mut self,
        run: usize,
        reader: &mut RunReader,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Block>, Error>> {
        let (blocks, ahead) = &mut self.runs[run];
        let block = match ahead {
            Ahead::Read(block) => block.take(),
            Ahead::Nothing | Ahead::Reading => ready!(reader.poll_next(cx))?,
        };
        self.spare_buffers += usize::from(!matches!(std::mem::take(ahead), Ahead::Nothing));
        *blocks += 1;
        if self.is_on
            && let Some(last) = block.as_ref().and_then(|block| block.records().last())
        {
            self.due.push(Reverse((prefix_of(last.key), run, *blocks)));
        }
        // Entries for blocks already taken pile up while the spare buffers serve other runs.
        if self.due.len() > 2 * self.runs.len() {
            self.due.retain(|&Reverse((_, run, blocks_then))| self.runs[run].0 == blocks_then);
        }
        Poll::Ready(Ok(block))
    }

    /// Starts reads with the spare buffers. `poll` polls the reader of a run.
    pub(super) fn read_ahead(
        &mut self,
        mut poll: impl FnMut(usize) -> Poll<Result<Option<Block>, Error>>,
    ) {
        while self.spare_buffers > 0
            && let Some(Reverse((_, run, blocks_then))) = self.due.pop()
        {
            // When prefixes tie, a run may already have taken the block that was forecast.
            let (blocks, ahead) = &mut self.runs[run];
            if *blocks == blocks_then {
                self.spare_buffers -= 1;
                // An error comes again when the block is really needed.
                *ahead = match poll(run) {
                    Poll::Ready(Ok(block)) => Ahead::Read(block),
                    _ => Ahead::Reading,
                };
            }
        }
    }
}
