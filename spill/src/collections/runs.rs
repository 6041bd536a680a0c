//! A sort's input: the buffer that is filling, those that helper threads are sorting, and finished runs.

use std::collections::VecDeque;
use std::mem::needs_drop;
use std::thread::JoinHandle;

use memweir_tracker::{MemTracker, Reservation, Task, hook};

use super::buffer::{Batch, Buffer};
use super::item::Item;
use super::order::Order;
use super::shared::panicked;
use super::storage::{Storage, start_helper};
use super::writer::{Run, RunWriter, bytes_to_write, stored_bytes};
use crate::error::Error;

const HELPERS: usize = 2;
/// A smaller buffer is sorted by the caller.
const LEAST_JOB_BYTES: usize = 256 << 10;
/// So is one of fewer items. They are large, and jobs would leave no room for the caller's next.
const LEAST_JOB_ITEMS: usize = 16;
/// A buffer of this size is sorted and encoded within the processor's cache.
const FIRST_RUN_BYTES: usize = 4 << 20;
/// A revocation waits for a run to be sorted, which this bounds.
const LARGEST_RUN_BYTES: usize = 512 << 20;

pub(super) struct Runs<T> {
    pub(super) order: Order<T>,
    /// Oldest first, as are the jobs that follow them.
    pub(super) finished: Vec<Run>,
    jobs: VecDeque<Job<T>>,
    pub(super) buffer: Buffer<T>,
    pub(super) has_spilled: bool,
    growth: Growth,
    storage: Storage,
}

/// A helper thread that makes a run. It takes no lock of the collection, and never waits for memory.
struct Job<T> {
    thread: JoinHandle<Result<(Run, Buffer<T>), Error>>,
    bytes: usize,
}

impl<T: Item> Runs<T> {
    pub(super) fn new(task: &Task, storage: &Storage, order: Order<T>) -> Self {
        Self {
            order,
            finished: Vec::new(),
            jobs: VecDeque::new(),
            buffer: Buffer::new(storage.context.tracker()),
            has_spilled: false,
            growth: Growth {
                task: task.detached(),
                least_bytes: usize::MAX,
                last_bytes: usize::MAX,
            },
            storage: storage.clone(),
        }
    }

    /// Whether the buffer has all the items.
    pub(super) fn is_only_buffer(&self) -> bool {
        self.finished.is_empty() && self.jobs.is_empty()
    }

    /// The size at which the buffer becomes a run.
    fn run_bytes(&self) -> usize {
        let room_bytes = self.storage.room_bytes;
        let bytes = if self.has_spilled {
            room_bytes / 8
        } else if self.is_only_buffer() && self.order.fold.is_none() {
            // An input that ends here is never encoded. Items' heap may count twice until it is.
            room_bytes / if needs_drop::<T>() { 4 } else { 3 }
        } else {
            let stored_bytes: usize = self.finished.iter().map(|run| run.bytes).sum();
            (room_bytes / 16).min(FIRST_RUN_BYTES.max(stored_bytes / 8))
        };
        bytes.min(LARGEST_RUN_BYTES)
    }

    pub(super) fn bytes_to_add(&self, batch: &Batch<T>) -> usize {
        self.buffer.bytes_to_add(batch, &self.order, self.run_bytes())
    }

    /// Empties `batch`, and returns the memory that it seems to have taken.
    pub(super) fn append(&mut self, batch: &mut Batch<T>) -> usize {
        let (run_bytes, rows) = (self.run_bytes(), batch.items.len());
        let estimated_bytes = batch.heap_bytes + rows * size_of::<T>().max(1);
        self.storage.context.count(|counts| counts.input_rows += rows as u64);
        self.buffer.append(batch, &self.order, run_bytes);
        estimated_bytes.max(if needs_drop::<T>() { self.growth.sample(&self.storage) } else { 0 })
    }

    pub(super) fn is_full(&self) -> bool {
        self.buffer.used_bytes().max(self.growth.bytes()) >= self.run_bytes()
    }

    /// The memory of the buffer's items once they are in blocks.
    pub(super) fn bytes_to_encode(&self) -> Result<usize, Error> {
        let bytes = self.buffer.items.iter().map(stored_bytes).sum::<Result<_, _>>()?;
        Ok(bytes_to_write(bytes, &self.storage))
    }

    /// Makes a run of a full buffer, on a helper thread if that pays. `room` is for its blocks.
    pub(super) fn start_run(&mut self, room: Option<Reservation>) -> Result<(), Error> {
        if self.buffer.used_bytes() < LEAST_JOB_BYTES || self.buffer.items.len() < LEAST_JOB_ITEMS {
            return self.finish_runs();
        }
        let spare = if self.jobs.len() == HELPERS { self.join_oldest()? } else { None };
        // A job's buffer is used again, unless it is from a much larger run.
        let spare = spare.filter(|spare| spare.allocated_bytes() <= 2 * self.run_bytes());
        let next = spare.unwrap_or_else(|| Buffer::new(self.storage.context.tracker()));
        let mut buffer = std::mem::replace(&mut self.buffer, next);
        let (order, writer, bytes) = (self.order.clone(), self.writer(), buffer.allocated_bytes());
        let job = move || {
            let _room = room;
            Ok((buffer.write_run(&order, writer)?, buffer))
        };
        self.jobs.push_back(Job { thread: start_helper(|builder| builder.spawn(job))?, bytes });
        self.growth.restart();
        Ok(())
    }

    /// Puts every item in a finished run, and frees the buffers.
    pub(super) fn finish_runs(&mut self) -> Result<(), Error> {
        let next = Buffer::new(self.storage.context.tracker());
        let mut buffer = std::mem::replace(&mut self.buffer, next);
        let last = buffer.write_run(&self.order, self.writer())?;
        drop(buffer);
        self.join_jobs()?;
        self.insert(self.finished.len(), last);
        self.growth.restart();
        Ok(())
    }

    pub(super) fn join_jobs(&mut self) -> Result<(), Error> {
        while self.join_oldest()?.is_some() {}
        Ok(())
    }

    fn join_oldest(&mut self) -> Result<Option<Buffer<T>>, Error> {
        let Some(job) = self.jobs.pop_front() else { return Ok(None) };
        let (run, buffer) = job.thread.join().map_err(|payload| panicked(&*payload))??;
        self.insert(self.finished.len(), run);
        Ok(Some(buffer))
    }

    pub(super) fn insert(&mut self, at: usize, run: Run) {
        if !run.partition.is_empty() {
            self.has_spilled |= run.partition.is_spilled();
            self.storage.context.tracker().in_scope(|| self.finished.insert(at, run));
        }
    }

    /// Once anything is on disk, later runs go there too, which leaves the memory to the buffers.
    pub(super) fn writer(&self) -> RunWriter {
        RunWriter::new(&self.storage, !self.has_spilled)
    }

    pub(super) fn revocable_bytes(&self) -> usize {
        let resident = self.finished.iter().map(|run| run.partition.resident_bytes());
        let jobs = self.jobs.iter().map(|job| job.bytes);
        resident.chain(jobs).sum::<usize>() + self.buffer.allocated_bytes()
    }

    /// All finished runs go first: any that stayed would keep the buffers near the limit, and stall
    /// every later run. Then one job goes at a time, and last the buffer, which makes a short run.
    pub(super) fn spill(&mut self, bytes: usize) -> Result<(), Error> {
        let kept_bytes = self.revocable_bytes().saturating_sub(bytes);
        self.has_spilled = true;
        loop {
            for run in &mut self.finished {
                run.partition.spill(&self.storage.context)?;
            }
            if self.revocable_bytes() <= kept_bytes {
                return Ok(());
            }
            if self.join_oldest()?.is_none() {
                return self.finish_runs();
            }
        }
    }
}

impl<T> Drop for Runs<T> {
    fn drop(&mut self) {
        self.jobs.drain(..).for_each(|job| drop(job.thread.join()));
    }
}

/// Watches the memory that the items may be charged to: the task's other scopes, and no scope.
///
/// An item can own far more than its estimate, in spare capacity or in fields that are not
/// serialized. The growth may be anyone's, so it only ends runs and batches early.
struct Growth {
    task: MemTracker,
    least_bytes: usize,
    last_bytes: usize,
}

impl Growth {
    /// Returns the growth since the last sample.
    fn sample(&mut self, storage: &Storage) -> usize {
        let own_bytes = storage.context.instance().used_bytes();
        let bytes = hook::process_bytes() + self.task.used_bytes().saturating_sub(own_bytes);
        self.least_bytes = self.least_bytes.min(bytes);
        bytes.saturating_sub(std::mem::replace(&mut self.last_bytes, bytes))
    }

    /// The growth since the buffer was started.
    fn bytes(&self) -> usize {
        self.last_bytes - self.least_bytes
    }

    fn restart(&mut self) {
        self.least_bytes = self.last_bytes;
    }
}
