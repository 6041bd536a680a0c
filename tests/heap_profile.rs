//! Heap profiles of code whose allocations are known.
//!
//! Each estimate that is checked rests on at least 1,536 sample points, so 15% is six standard
//! deviations. Large blocks are never touched, and so take no memory.

mod events;

use std::alloc::Layout;
use std::hint::black_box;
use std::io::Read;
use std::sync::mpsc::channel;
use std::time::Duration;

use events::{Fields, OnEvent};
use memweir::{Allocator, HeapProfile, ProfileMoment, Runtime, Task, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

#[cfg(not(memweir_asan))]
memweir::hook_c_malloc!();

const M: usize = 1 << 20;
const SITE_BYTES: usize = 768 * M;
/// A block of this size is sampled for certain, and stands for itself.
const SURE_BYTES: usize = 32 * M;

fn sampled(budget: usize) -> (Runtime, Task) {
    let runtime = Runtime::builder().budget(budget).build().unwrap();
    runtime.set_heap_sampling(true);
    let query = runtime.query("q1").start().unwrap();
    (runtime, query)
}

macro_rules! sites {
    ($($name:ident)*) => {$(
        #[inline(never)]
        fn $name(bytes: usize) -> Vec<u8> {
            black_box(stringify!($name));
            black_box(Vec::with_capacity(bytes))
        }
    )*};
}
sites!(first_site second_site third_site);

fn bytes_in(profile: &HeapProfile, function: &str) -> usize {
    let is_in = |frame: &memweir::heap_profile::Frame| frame.function.contains(function);
    let sites = profile.sites().iter().filter(|site| site.frames.iter().any(is_in));
    sites.map(|site| site.bytes).sum()
}

/// How many sure blocks the first three sites held.
fn blocks(runtime: &Runtime, id: u64, moment: ProfileMoment) -> Option<[usize; 3]> {
    let profile = runtime.heap_profile(id, moment)?;
    Some(["first_site", "second_site", "third_site"].map(|at| bytes_in(&profile, at) / SURE_BYTES))
}

#[track_caller]
fn assert_near(estimate: usize, bytes: usize) {
    assert!(estimate.abs_diff(bytes) <= bytes * 15 / 100, "{estimate} for {bytes}");
}

#[test]
fn sites_of_every_size_are_estimated_within_15_percent_among_short_lived_blocks() {
    #[inline(never)]
    fn grown_site(bytes: usize) -> Vec<u8> {
        let mut block = first_site(bytes / 2);
        block.reserve_exact(bytes);
        block
    }
    #[inline(never)]
    fn chunk_site(bytes: usize) -> memweir::heap::Allocation {
        black_box(Allocator.allocate(Layout::array::<u8>(bytes).unwrap()).unwrap())
    }

    let (runtime, query) = sampled(64 << 30);
    let (join, sort) = (query.tracker("join"), query.tracker("sort"));
    let mut kept = (Vec::new(), Vec::new());
    for _ in 0..SITE_BYTES / M {
        join.in_scope(|| {
            for _ in 0..16 {
                drop(first_site(100 << 10));
                kept.0.push(second_site(64 << 10));
            }
            kept.0.push(third_site(M));
        });
        sort.in_scope(|| {
            kept.0.extend((0..4).map(|_| grown_site(M / 4)));
            kept.1.extend((0..8).map(|_| chunk_site(M / 8)));
        });
    }
    let profile = runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap();
    for site in ["second_site", "third_site", "grown_site", "chunk_site"] {
        assert_near(bytes_in(&profile, site), SITE_BYTES);
    }
    assert_eq!(bytes_in(&profile, "first_site"), 0);
    for tracker in [&join, &sort] {
        let sites = profile.sites().iter();
        let own = sites.filter(|site| site.operator.as_deref() == Some(tracker.label()));
        assert_near(own.map(|site| site.bytes).sum(), tracker.used_bytes());
    }
    // A site begins at its own line, not in the allocator.
    assert!(profile.sites()[0].frames[0].function.contains("_site"), "{}", profile.top_lines(4));

    std::thread::spawn(move || drop(kept)).join().unwrap();
    assert_eq!(runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap().total_bytes(), 0);
    assert_eq!(query.used_bytes(), 0);
    let peak = runtime.heap_profile(query.id(), ProfileMoment::Peak).unwrap();
    assert_near(peak.total_bytes(), 4 * SITE_BYTES);
}

#[test]
fn small_blocks_are_estimated_and_credited_exactly_wherever_they_are_freed() {
    let runtime = Runtime::builder().budget(1 << 30).build().unwrap();
    runtime.set_heap_sampling(true);
    let (mut estimate, mut bytes) = (0, 0);
    while bytes < SITE_BYTES {
        let query = runtime.query("small").start().unwrap();
        let mut kept = Vec::with_capacity(1 << 17);
        query.in_scope(|| {
            for size in [200, 240, 90, 1024, 3000].into_iter().cycle().take(kept.capacity()) {
                kept.push(second_site(size - 1));
                // It stays in its size class.
                kept.last_mut().unwrap().reserve_exact(size);
            }
        });
        bytes += query.used_bytes();
        estimate += runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap().total_bytes();
        std::thread::scope(|threads| {
            let (ours, theirs) = kept.split_at_mut(1 << 16);
            threads.spawn(|| theirs.fill_with(Vec::new));
            query.in_scope(|| ours.fill_with(Vec::new));
        });
        let live = runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap();
        assert_eq!((query.used_bytes(), live.total_bytes()), (0, 0));
    }
    assert_near(estimate, bytes);
}

#[test]
fn the_peak_and_the_leftovers_outlive_the_task_and_its_trackers() {
    let (runtime, query) = sampled(1 << 30);
    let id = query.id();
    let leaked = query.tracker("join").tracker("table").in_scope(|| {
        drop(third_site(SURE_BYTES));
        drop([first_site(SURE_BYTES), first_site(SURE_BYTES), second_site(SURE_BYTES)]);
        third_site(SURE_BYTES)
    });
    assert_eq!(blocks(&runtime, id, ProfileMoment::Peak), Some([2, 1, 0]));
    drop(query);
    assert_eq!(blocks(&runtime, id, ProfileMoment::Peak), Some([2, 1, 0]));
    assert_eq!(blocks(&runtime, id, ProfileMoment::Failure), None);

    // More tasks end than are kept.
    for _ in 0..300 {
        runtime.query("later").start().unwrap().in_scope(|| drop(first_site(SURE_BYTES)));
    }
    assert!(runtime.heap_profile(id + 1, ProfileMoment::Peak).is_none());
    let leftovers = runtime.heap_profile(id, ProfileMoment::Live).unwrap();
    let [site] = leftovers.sites() else { panic!("{leftovers:?}") };
    assert_eq!((site.bytes, site.operator.as_deref()), (SURE_BYTES, Some("join/table")));
    assert!(site.frames[0].function.contains("third_site"), "{site:?}");

    let mut file = Vec::new();
    flate2::read::GzDecoder::new(&leftovers.to_pprof()[..]).read_to_end(&mut file).unwrap();
    for text in ["inuse_space", "q1", "join/table", "third_site"] {
        assert!(String::from_utf8_lossy(&file).contains(text), "{text}");
    }
    drop(leaked);
    assert_eq!(blocks(&runtime, id, ProfileMoment::Live), Some([0, 0, 0]));
}

#[test]
fn a_switch_acts_on_a_running_task_and_its_own_wins() {
    let runtime = Runtime::builder().budget(1 << 30).build().unwrap();
    let [one, other] = ["one", "other"].map(|label| runtime.query(label).start().unwrap());
    let allocate = |site: fn(usize) -> Vec<u8>| {
        [&one, &other].map(|query| query.in_scope(|| site(SURE_BYTES)))
    };
    one.in_scope(|| drop(first_site(8 * SURE_BYTES)));
    let _unseen = allocate(first_site);
    assert!(!runtime.is_heap_sampling());
    assert_eq!(blocks(&runtime, one.id(), ProfileMoment::Live), None);

    assert!(runtime.set_task_heap_sampling(one.id(), true));
    assert_eq!(blocks(&runtime, one.id(), ProfileMoment::Peak), Some([0, 0, 0]));
    let seen = allocate(second_site);
    runtime.set_heap_sampling(true);
    runtime.set_task_heap_sampling(one.id(), false);
    let _later = allocate(third_site);
    assert!(runtime.is_task_heap_sampling(other.id()) && !runtime.is_task_heap_sampling(one.id()));
    assert_eq!(blocks(&runtime, other.id(), ProfileMoment::Live), Some([0, 0, 1]));
    drop(seen);
    // Its higher peak came before sampling did.
    assert_eq!(blocks(&runtime, one.id(), ProfileMoment::Peak), Some([0, 1, 0]));
    assert!(!runtime.set_task_heap_sampling(u64::MAX, true));
}

#[test]
fn a_refusal_and_a_cancellation_keep_their_moments_and_the_event_names_the_sites() {
    let (sender, events) = channel();
    let top_sites = OnEvent(move |_: &str, mut fields: Fields| {
        if let Some(sites) = fields.remove("top_sites") {
            sender.send(sites).unwrap();
        }
    });
    tracing::subscriber::set_global_default(top_sites).unwrap();
    let (runtime, query) = sampled(4 * SURE_BYTES);
    let first = query.in_scope(|| first_site(SURE_BYTES));
    assert!(query.try_reserve(4 * SURE_BYTES).is_err());
    drop(first);
    assert_eq!(blocks(&runtime, query.id(), ProfileMoment::Failure), Some([1, 0, 0]));

    let held = query.in_scope(|| [third_site(SURE_BYTES), second_site(2 * SURE_BYTES)]);
    query.set_limit(Some(SURE_BYTES));
    assert!(query.checkpoint().is_err());
    let id = query.id();
    drop((held, query));
    assert_eq!(blocks(&runtime, id, ProfileMoment::Failure), Some([0, 2, 1]));
    let event = events.recv_timeout(Duration::from_secs(60)).unwrap();
    let (largest, next) = event.split_once("; ").expect(&event);
    assert!(largest.contains("64.0 MiB in ") && largest.contains("second_site"), "{event}");
    assert!(next.contains("third_site"), "{event}");
}

#[cfg(all(target_os = "linux", not(memweir_asan)))]
#[test]
fn a_c_library_has_sites_too() {
    let (runtime, query) = sampled(1 << 30);
    let (text, mut packed) = ("memory ".repeat(300_000), vec![0; M]);
    query.in_scope(|| zstd::bulk::compress_to_buffer(text.as_bytes(), &mut packed, 12)).unwrap();
    let peak = runtime.heap_profile(query.id(), ProfileMoment::Peak).unwrap();
    assert_near(bytes_in(&peak, "ZSTD_"), query.peak_bytes());
    assert!(peak.sites()[0].frames[0].function.starts_with("ZSTD_"), "{}", peak.top_lines(1));
}

#[test]
fn threads_share_sites_and_ended_tasks_give_theirs_back() {
    #[inline(never)]
    fn branch(path: usize, depth: usize) {
        match (depth, path % 2) {
            (0, _) => drop(first_site(8 * M)),
            (_, 0) => branch(path / 2, depth - 1),
            _ => branch(black_box(path / 2), depth - 1),
        }
        black_box(path);
    }

    // Together they have more stacks than the table does.
    let runtime = Runtime::builder().budget(1 << 30).build().unwrap();
    runtime.set_heap_sampling(true);
    for _ in 0..34 {
        let query = runtime.query("wide").start().unwrap();
        std::thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| query.in_scope(|| (0..512).for_each(|path| branch(path, 9))));
            }
        });
        let _kept = query.in_scope(|| second_site(SURE_BYTES));
        let live = runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap();
        assert_eq!([live.total_bytes(), bytes_in(&live, "second_site")], [SURE_BYTES; 2]);
    }
}

#[test]
fn leftovers_of_many_tasks_do_not_use_up_the_sites() {
    let runtime = Runtime::builder().budget(1usize << 40).build().unwrap();
    runtime.set_heap_sampling(true);
    let leave = |_| {
        let query = runtime.query("q").start().unwrap();
        // These are never touched, so they take no memory.
        (query.id(), query.in_scope(|| black_box(Vec::<u8>::with_capacity(2 * M))))
    };
    let leftovers: Vec<_> = (0..18_000).map(leave).collect();
    let has_stack = |&(id, _): &(u64, _)| {
        let profile = runtime.heap_profile(id, ProfileMoment::Live).unwrap();
        profile.sites().iter().any(|site| !site.frames.is_empty())
    };
    assert!(leftovers.iter().rev().take(16).any(has_stack));
}

#[test]
fn a_hash_map_has_its_callers_line_and_labels_stay_text() {
    let (runtime, query) = sampled(1 << 30);
    let new_map = || std::collections::HashMap::<u64, [u64; 7]>::with_capacity(400_000);
    let _map = query.tracker("red\x1b[31m").in_scope(|| black_box(new_map()));
    let profile = runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap();
    let top = profile.top_lines(1).to_string();
    assert!(top.contains("tests/heap_profile.rs:"), "{top}");

    let mut file = Vec::new();
    flate2::read::GzDecoder::new(&profile.to_pprof()[..]).read_to_end(&mut file).unwrap();
    assert!(String::from_utf8_lossy(&file).contains(r"red\u{1b}[31m"));
}
