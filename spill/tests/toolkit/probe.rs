//! Toy operators that note each call, and check the driver's side of the contract.

use std::sync::Arc;
use std::task::{Context, Poll};

use memweir_spill::{AsyncOperator, Driver, Error, Operator, Pull, Revocation, Task};
use memweir_tracker::{Lock, MemTracker, untracked};

use crate::support::{Batch, pause};

#[derive(Clone, Default)]
pub struct Log(Arc<Lock<Vec<&'static str>>>);

impl Log {
    pub fn note(&self, call: &'static str) {
        untracked(|| self.0.lock().push(call));
    }

    pub fn text(&self) -> String {
        self.0.lock().join(" ")
    }

    pub fn count(&self, call: &str) -> usize {
        self.0.lock().iter().filter(|&&noted| noted == call).count()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    FailStart,
    FailIo,
    FailFinish,
    Panic,
    /// The I/O never ends, and the test drops the driver.
    Stall,
}

/// Keeps as many bytes as each batch says, and gives one batch at the end.
#[derive(Default)]
pub struct Probe {
    pub log: Log,
    pub minimum_bytes: usize,
    pub workspace_bytes: usize,
    /// Each push claims to need this many times what it holds, as a table that grows would.
    pub growth: usize,
    /// What goes wrong, and in which revocation.
    pub fault: Option<(Fault, usize)>,
    pub kept: Vec<Vec<u8>>,
    pub has_ended: bool,
    pub has_answered: bool,
    pub is_revoking: bool,
}

impl Probe {
    pub fn new(log: &Log) -> Self {
        Self { log: log.clone(), ..Self::default() }
    }

    fn called(&self, call: &'static str, tracker: &str) {
        assert!(!self.is_revoking, "{call} during a revocation");
        assert_eq!(MemTracker::current().unwrap().label(), tracker, "{call}");
        self.log.note(call);
    }

    fn fault(&self) -> Option<Fault> {
        self.fault.filter(|&(_, nth)| nth + 1 == self.log.count("start")).map(|(fault, _)| fault)
    }
}

fn fail_if(fails: bool) -> Result<(), Error> {
    if fails { Err(untracked(|| Error::operator("injected"))) } else { Ok(()) }
}

impl Operator<Batch> for Probe {
    fn minimum_bytes(&self) -> usize {
        self.minimum_bytes
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn bytes_to_push(&self, bytes: &Batch) -> usize {
        2 * bytes + self.growth * self.revocable_bytes()
    }

    fn push(&mut self, bytes: Batch) -> Result<(), Error> {
        self.called("push", "state");
        self.kept.push(vec![0; bytes]);
        Ok(())
    }

    fn end_input(&mut self) -> Result<(), Error> {
        self.called("end", "state");
        self.has_ended = true;
        Ok(())
    }

    fn poll_pull(&mut self, _: &mut Context<'_>) -> Poll<Result<Pull<Batch>, Error>> {
        self.called("pull", "state");
        if !self.has_ended {
            return Poll::Ready(Ok(Pull::NeedsInput));
        }
        let is_done = std::mem::replace(&mut self.has_answered, true);
        Poll::Ready(Ok(if is_done { Pull::Done } else { Pull::Batch(7) }))
    }

    fn revocable_bytes(&self) -> usize {
        assert!(!self.is_revoking, "asked during a revocation");
        self.kept.iter().map(Vec::len).sum()
    }

    fn start_revoke(&mut self, _: usize) -> Result<Revocation, Error> {
        self.called("start", "workspace");
        let (fault, log, kept) = (self.fault(), self.log.clone(), std::mem::take(&mut self.kept));
        fail_if(fault == Some(Fault::FailStart))?;
        self.is_revoking = true;
        Ok(Box::pin(async move {
            pause().await;
            assert_eq!(MemTracker::current().unwrap().label(), "workspace");
            match fault {
                Some(Fault::Panic) => std::panic::resume_unwind(untracked(|| Box::new(()))),
                Some(Fault::Stall) => std::future::pending().await,
                _ => log.note("io"),
            }
            drop(kept);
            fail_if(fault == Some(Fault::FailIo))
        }))
    }

    fn finish_revoke(&mut self) -> Result<(), Error> {
        self.is_revoking = false;
        self.called("finish", "workspace");
        fail_if(self.fault() == Some(Fault::FailFinish))
    }
}

/// Appends a source of `count` equal batches. Unless it `ends`, it then waits for ever.
pub fn add_source(driver: &mut Driver<Batch>, task: &Task, batch: Batch, count: usize, ends: bool) {
    driver.add(&task.stage("source"), |context| {
        AsyncOperator::new(&context, async move |mut port| {
            for _ in 0..count {
                port.send(batch).await;
            }
            if ends { Ok(()) } else { std::future::pending().await }
        })
    });
}

/// A source and a probe in one driver.
pub fn probed(task: &Task, probe: Probe, batch: Batch, count: usize, ends: bool) -> Driver<Batch> {
    let mut driver = crate::support::new_driver(task);
    add_source(&mut driver, task, batch, count, ends);
    driver.add(&task.stage("probe"), |_| probe);
    driver
}
