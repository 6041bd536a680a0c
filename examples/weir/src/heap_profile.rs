//! `--heap-profile`: the code that held the query's memory at its peak.

use std::path::Path;

use anyhow::Result;
use memweir::{ProfileMoment, Runtime};

use crate::report::ProfileFile;

pub fn start(runtime: &Runtime, path: &Path) -> Result<ProfileFile> {
    runtime.set_heap_sampling(true);
    ProfileFile::prepare(path)
}

/// Of several copies, the one with the highest peak. It is empty if nothing was sampled.
pub fn write(runtime: &Runtime, file: &ProfileFile) -> Result<()> {
    // After a failure, tasks may still be ending. In this order, none is missed.
    let (active, ended) = (runtime.active_tasks(), runtime.history().ended_tasks);
    let mut tasks = Vec::from_iter(active.iter().map(|task| (task.peak_bytes, task.id)));
    tasks.extend(ended.iter().map(|task| (task.peak_bytes, task.id)));
    tasks.sort_unstable();
    let profile =
        tasks.iter().rev().find_map(|&(_, id)| runtime.heap_profile(id, ProfileMoment::Peak));
    file.write_bytes(&profile.unwrap_or_default().to_pprof())
}
