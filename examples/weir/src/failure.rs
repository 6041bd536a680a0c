//! Turns any failure into one message and an exit status.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Mutex;

use memweir::MemoryError;
use memweir::error::{BuildError, Printable};
use memweir::spill::SpillError;

use crate::os;

/// A signal ended the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    Interrupted,
    Terminated,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Interrupted { "interrupted" } else { "terminated" })
    }
}

impl std::error::Error for Stopped {}

static LAST_PANIC: Mutex<Option<String>> = Mutex::new(None);

/// The Parquet decoder panics on some damaged files, and the scan turns that into an error. So a
/// worker's panic is only recorded, and printed if it is what ended the run.
pub fn record_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        match (std::thread::current().name(), LAST_PANIC.lock()) {
            (Some("main"), _) | (_, Err(_)) => print(panic),
            (_, Ok(mut last)) => *last = Some(panic.to_string()),
        }
    }));
}

pub fn report(error: &anyhow::Error, may_spill: bool) -> ExitCode {
    if let Some(usage_error) = error.downcast_ref::<clap::Error>() {
        usage_error.exit();
    }
    // If standard error is closed, only the exit status can report the failure.
    let _ = writeln!(io::stderr(), "weir: {}", Printable(&describe(error, may_spill)));
    ExitCode::from(if error.downcast_ref() == Some(&Stopped::Interrupted) { 130 } else { 1 })
}

fn describe(error: &anyhow::Error, may_spill: bool) -> String {
    let (memory, spill): (Option<&MemoryError>, Option<&SpillError>) =
        match (error.downcast_ref(), error.downcast_ref()) {
            (Some(memweir::Error::Memory(memory)), _) => (Some(memory), None),
            (Some(memweir::Error::Spill(spill)), _) | (_, Some(BuildError::Spill(spill))) => {
                (None, Some(spill))
            }
            _ => (error.downcast_ref(), None),
        };
    let report = match error.downcast_ref() {
        Some(memweir::Error::Workspace { report, .. }) => Some(&**report),
        _ => memory.and_then(MemoryError::limit_report),
    };
    if let Some(report) = report {
        let or_spill = if may_spill { "" } else { ", or leave out --no-spill" };
        return format!("out of memory: {}; raise --memory-limit{or_spill}", report.facts());
    }
    let is_bug = error.is::<tokio::task::JoinError>()
        || matches!(error.downcast_ref(), Some(memweir::Error::Driver(_)));
    if let Some(panic) = LAST_PANIC.lock().ok().and_then(|mut last| last.take()).filter(|_| is_bug)
    {
        return format!("internal error: {panic}");
    }
    if error.downcast_ref::<io::Error>().is_some_and(os::is_out_of_descriptors) {
        return format!("{error}; raise the limit on open files (ulimit -n)");
    }
    if spill.is_none() && !error.is::<BuildError>() {
        return error.to_string();
    }
    // The library's advice names its settings, which are flags here.
    let flags = [
        ("`memory_limit`", "--memory-limit"),
        ("`spill_dirs`", "--spill-dir"),
        ("`spill_quota`", "--spill-quota"),
        ("`spill_to_ram`", "--spill-to-ram"),
    ];
    flags
        .into_iter()
        .fold(error.to_string(), |message, (setting, flag)| message.replace(setting, flag))
}
