//! Reads a run for a merge, and lets other threads fetch its next block.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use memweir_tracker::{Lock, Reservation};

use crate::driver::OperatorContext;
use crate::error::Error;
use crate::partition::PartitionReader;
use crate::storage::Block;

#[derive(Debug)]
pub(super) struct RunReader {
    shared: Arc<Lock<Shared>>,
    /// The reader's figure, which is asked for too often to wait for another thread's read. Others
    /// read only while it is zero.
    resident_bytes: usize,
    /// It has given a block since its next was last offered to other threads.
    is_due: bool,
}

#[derive(Debug)]
struct Shared {
    reader: PartitionReader,
    next: Option<Block>,
    /// No other thread may read. The merge waits for a read and must keep its waker, or it has ended.
    is_exclusive: bool,
}

/// Blocks that a [`Merger`](super::Merger) will need, and that any thread can fetch and decrypt for
/// it. The merger reads whatever is not there in time, so this may be run late or never.
#[derive(Debug, Default)]
pub struct ReadAhead(Vec<Weak<Lock<Shared>>>);

impl ReadAhead {
    /// Takes the blocks that need no wait for the disk, and starts the reads of the others.
    pub fn run(self) {
        for shared in self.0.iter().filter_map(Weak::upgrade) {
            let Shared { reader, next: next @ None, is_exclusive: false } = &mut *shared.lock()
            else {
                continue;
            };
            // An error comes again when the merge asks for the block.
            if let Poll::Ready(Ok(block)) =
                reader.poll_next(&mut Context::from_waker(Waker::noop()))
            {
                *next = block;
            }
        }
    }

    pub(super) fn add(&mut self, reader: &mut RunReader) {
        if std::mem::take(&mut reader.is_due) && reader.resident_bytes == 0 {
            self.0.push(Arc::downgrade(&reader.shared));
        }
    }
}

impl RunReader {
    pub fn new(reader: PartitionReader) -> Self {
        let resident_bytes = reader.resident_bytes();
        let shared = Arc::new(Lock::new(Shared { reader, next: None, is_exclusive: false }));
        Self { shared, resident_bytes, is_due: false }
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Block>, Error>> {
        let Shared { reader, next, is_exclusive } = &mut *self.shared.lock();
        let poll = match next.take() {
            Some(block) => Poll::Ready(Ok(Some(block))),
            None => reader.poll_next(cx),
        };
        (*is_exclusive, self.resident_bytes) = (poll.is_pending(), reader.resident_bytes());
        self.is_due = matches!(poll, Poll::Ready(Ok(Some(_))));
        poll
    }

    pub fn wait_for_room(&self) -> impl Future<Output = Result<Reservation, Error>> + use<> {
        self.shared.lock().reader.wait_for_room()
    }

    pub fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    pub fn spill(&mut self, context: &OperatorContext) -> Result<usize, Error> {
        let reader = &mut self.shared.lock().reader;
        let result = reader.spill(context);
        self.resident_bytes = reader.resident_bytes();
        result
    }
}

impl Drop for RunReader {
    fn drop(&mut self) {
        // A read that started after this would outlive the merge's reservation.
        self.shared.lock().is_exclusive = true;
    }
}
