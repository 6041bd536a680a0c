//! Turns return addresses into functions and lines.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};

use super::Frame;
use crate::lock::Lock;

/// More resolved addresses than this are forgotten.
const MOST_KEPT: usize = 4096;

/// The frames at each address, of which all but the last were inlined.
static RESOLVED: Lock<BTreeMap<usize, Vec<Frame>>> = Lock::new(BTreeMap::new());

pub(super) struct Symbols(MutexGuard<'static, BTreeMap<usize, Vec<Frame>>>);

impl Symbols {
    pub(super) fn open() -> Self {
        Self(RESOLVED.lock())
    }

    /// Innermost first, without the frames between the caller and the sampler.
    pub(super) fn frames(&mut self, return_addresses: &[usize]) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in return_addresses {
            frames.extend_from_slice(self.0.entry(address).or_insert_with(|| resolve(address)));
        }
        frames.drain(..frames.iter().position(|frame| !is_plumbing(frame)).unwrap_or(0));
        frames
    }
}

impl Drop for Symbols {
    fn drop(&mut self) {
        // Parsed debug information is large, and would take its room from the tasks for good.
        backtrace::clear_symbol_cache();
        if self.0.len() > MOST_KEPT {
            self.0.clear();
        }
    }
}

fn resolve(return_address: usize) -> Vec<Frame> {
    let unnamed = || Arc::from(format!("{return_address:#x}"));
    let mut frames = Vec::new();
    // It steps back into the call instruction itself.
    backtrace::resolve(std::ptr::without_provenance_mut(return_address), |symbol| {
        frames.push(Frame {
            function: symbol.name().map_or_else(unnamed, |name| format!("{name:#}").into()),
            file: symbol.filename().map(|file| file.to_string_lossy().into()),
            line: symbol.lineno(),
        });
    });
    if frames.is_empty() {
        frames.push(Frame { function: unnamed(), file: None, line: None });
    }
    frames
}

/// Whether a frame is of the unwinder, the allocator or the standard library.
///
/// Without debug information a frame has no file, and with line tables alone its name has no path.
fn is_plumbing(Frame { function, file, .. }: &Frame) -> bool {
    const CRATES: [&str; 8] = [
        "alloc",
        "core",
        "std",
        "hashbrown",
        "__rustc",
        "backtrace",
        "memweir_alloc",
        "memweir_tracker",
    ];
    const ENTRIES: [&str; 6] =
        ["malloc", "calloc", "realloc", "aligned_alloc", "memalign", "posix_memalign"];
    let path = function.trim_start_matches('<');
    let is_by_name = path.split_once("::").is_some_and(|(name, _)| CRATES.contains(&name))
        || path.contains(" as alloc::")
        || path.starts_with("__rust_")
        || ENTRIES.contains(&path);
    is_by_name || file.as_deref().is_some_and(is_plumbing_file)
}

fn is_plumbing_file(file: &str) -> bool {
    // The allocator's folder is beside this crate's, and differs from it in this one word.
    let is_ours = env!("CARGO_MANIFEST_DIR").rsplit_once("tracker").is_some_and(|(head, tail)| {
        let folder = |name| file.strip_prefix(head)?.strip_prefix(name)?.strip_prefix(tail);
        ["tracker", "alloc"].into_iter().filter_map(folder).any(|rest| rest.starts_with("/src/"))
    });
    is_ours
        || ["/rustc/", "/rust/deps/", "/rustlib/src/", "/backtrace-0."]
            .iter()
            .any(|part| file.contains(part))
}
