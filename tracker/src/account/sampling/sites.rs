//! Sites: the sampled bytes of one task, operator and call stack.
//!
//! A task's sites form a tree that only grows, and is searched by the bits of a hash.
//!
//! The peak's profile is copied lazily. The task's [high-water mark](Account::high_water) names its
//! latest peak. The first change to a site after a new mark saves the bytes that the site had until then.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::pool::Pool;
use crate::account::{Account, Link};

const MOST_SITES: usize = 16 << 10;
/// The rest is for sites without a stack, which keep the totals right once these are used up.
const MOST_STACKS: usize = 15 << 10;
/// A deeper stack loses its outer frames.
pub(super) const MOST_FRAMES: usize = 128;

static SITES: Pool<Site> = Pool::new();

#[derive(Default)]
struct Site {
    hash: AtomicU64,
    /// Each is an index plus one, or zero.
    children: [AtomicU32; 2],
    /// One for the tree, and one for each `SiteRef`.
    references: AtomicU32,
    /// How often the entry has been given back.
    generation: AtomicU32,
    depth: AtomicU32,
    /// Cleared when the tree is dropped.
    task: Link,
    operator_key: AtomicU64,
    live_bytes: AtomicUsize,
    /// What it held when the task reached `saved_mark`.
    saved_bytes: AtomicUsize,
    saved_mark: AtomicUsize,
    /// In rows, since longer arrays have no `Default`.
    frames: [[AtomicUsize; 32]; MOST_FRAMES / 32],
}

#[cfg(not(memweir_loom))]
#[allow(unsafe_code)]
// SAFETY: each field is of atomic numbers, or is a `Link`, whose zero is `None`.
unsafe impl crate::sync::AllAtomic for Site {}

pub(super) fn open() {
    SITES.open(MOST_SITES);
}

/// Keeps a site from being reused.
pub(crate) struct SiteRef(u32, &'static Site);

impl SiteRef {
    /// The site of `task` for this operator and stack, which is added if it is new.
    pub(super) fn find(task: &'static Account, operator_key: u64, stack: &[usize]) -> Option<Self> {
        let mut hasher = DefaultHasher::new();
        (operator_key, stack).hash(&mut hasher);
        let (hash, mut link, mut new) = (hasher.finish(), &task.sampling.first_site, None);
        for bit in 0..u64::BITS {
            let mut child = link.load(Acquire);
            if child == 0 {
                let site = new.take().or_else(|| Self::create(task, hash, operator_key, stack))?;
                let for_tree = site.clone();
                match link.compare_exchange(0, site.0 + 1, AcqRel, Acquire) {
                    Ok(_) => return Some(site).inspect(|_| _ = for_tree.into_index()),
                    Err(other) => (child, new) = (other, Some(site)),
                }
            }
            let site = SITES.get(child - 1)?;
            if site.hash.load(Relaxed) == hash {
                return Self::share(child - 1);
            }
            link = &site.children[(hash >> bit & 1) as usize];
        }
        None
    }

    fn create(task: &'static Account, hash: u64, key: u64, stack: &[usize]) -> Option<Self> {
        let (index, site) = SITES.take(if stack.is_empty() { MOST_SITES } else { MOST_STACKS })?;
        site.hash.store(hash, Relaxed);
        site.children.iter().for_each(|child| child.store(0, Relaxed));
        site.live_bytes.store(0, Relaxed);
        // A stale `upgrade` that sees this sees the new generation too.
        site.references.store(1, Release);
        site.depth.store(stack.len() as u32, Relaxed);
        site.task.store(Some(task));
        site.operator_key.store(key, Relaxed);
        site.saved_bytes.store(0, Relaxed);
        site.saved_mark.store(0, Relaxed);
        for (frame, &address) in site.frames.as_flattened().iter().zip(stack) {
            frame.store(address, Relaxed);
        }
        Some(Self(index, site))
    }

    /// A new reference, unless the last one has gone.
    fn share(index: u32) -> Option<Self> {
        let site = SITES.get(index)?;
        let add = |count| (count > 0).then_some(count + 1);
        site.references.fetch_update(Acquire, Relaxed, add).ok().map(|_| Self(index, site))
    }

    /// A number that finds this site again while it lives, and does not keep it.
    pub(super) fn downgrade(&self) -> u64 {
        u64::from(self.1.generation.load(Relaxed)) << 32 | u64::from(self.0)
    }

    pub(super) fn upgrade(weak: u64) -> Option<Self> {
        Self::share(weak as u32).filter(|site| site.downgrade() == weak)
    }

    /// Keeps the reference, for [`from_index`](Self::from_index) to take over.
    fn into_index(self) -> u32 {
        std::mem::ManuallyDrop::new(self).0
    }

    fn from_index(index: u32) -> Option<Self> {
        Some(Self(index, SITES.get(index)?))
    }

    pub(super) fn add_bytes(&self, bytes: isize) {
        let Site { task, live_bytes, saved_bytes, saved_mark, .. } = self.1;
        // Read before the mark is claimed, since other threads change it only after that.
        let (mark, before) = (task.load().map_or(0, Account::high_water), live_bytes.load(Acquire));
        if saved_mark.load(Acquire) < mark && saved_mark.fetch_max(mark, AcqRel) < mark {
            saved_bytes.store(before, Relaxed);
        }
        live_bytes.fetch_add(bytes as usize, Release);
    }

    pub(crate) fn live_bytes(&self) -> usize {
        self.1.live_bytes.load(Acquire)
    }

    /// What it held when its task reached `mark`, which is the latest.
    pub(crate) fn bytes_at(&self, mark: usize) -> usize {
        let live_bytes = self.live_bytes();
        let is_saved = self.1.saved_mark.load(Acquire) >= mark;
        if is_saved { self.1.saved_bytes.load(Relaxed) } else { live_bytes }
    }

    pub(crate) fn operator_key(&self) -> u64 {
        self.1.operator_key.load(Relaxed)
    }

    pub(crate) fn return_addresses(&self) -> Vec<usize> {
        let frames = self.1.frames.as_flattened().iter().take(self.1.depth.load(Relaxed) as usize);
        frames.map(|frame| frame.load(Relaxed)).collect()
    }
}

impl Clone for SiteRef {
    fn clone(&self) -> Self {
        self.1.references.fetch_add(1, Relaxed);
        Self(self.0, self.1)
    }
}

impl Drop for SiteRef {
    fn drop(&mut self) {
        if self.1.references.fetch_sub(1, AcqRel) == 1 {
            self.1.generation.fetch_add(1, Relaxed);
            SITES.give_back(self.0);
        }
    }
}

/// The sites of the tree whose root is `first`, each through `reference`.
fn walk(first: u32, reference: fn(u32) -> Option<SiteRef>) -> Vec<SiteRef> {
    let follow = |link: u32| reference(link.checked_sub(1)?);
    let (mut sites, mut visited) = (Vec::from_iter(follow(first)), 0);
    while let Some(&SiteRef(_, site)) = sites.get(visited) {
        sites.extend(site.children.iter().filter_map(|child| follow(child.load(Acquire))));
        visited += 1;
    }
    sites
}

impl Account {
    /// On a task: all its sites.
    pub(crate) fn sites(&self) -> Vec<SiteRef> {
        walk(self.sampling.first_site.load(Acquire), SiteRef::share)
    }

    /// On a task that no thread is in: gives up its tree.
    pub(crate) fn drop_sites(&self) {
        for site in walk(self.sampling.first_site.swap(0, AcqRel), SiteRef::from_index) {
            site.1.task.store(None);
        }
    }
}
