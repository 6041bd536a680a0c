//! A manager's tasks: queued, running, and ended with bytes left over.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::TaskCore;
use super::group::GroupCore;
use super::heap::EndedHeaps;
use super::kind::TaskKind;
use crate::account::{Account, AccountPin};
use crate::settings::SlotPolicy;
use crate::sync::atomic::Ordering::Relaxed;

/// So many ended tasks with the most bytes keep their labels. The list is cut at twice this.
const LISTED_ENDED_TASKS: usize = 128;

const ENDED_LABEL_BYTES: usize = 1 << 10;

/// Stands for all the others.
pub(crate) const UNLISTED_LABEL: &str = "other ended tasks";

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) queued: BTreeMap<u64, Arc<TaskCore>>,
    pub(crate) running: BTreeMap<u64, Arc<TaskCore>>,
    pub(crate) ended: VecDeque<Ended>,
    /// The accounts of other ended tasks that a tracker may still keep open, with their groups' ids.
    pub(crate) unlisted: Vec<(Weak<AccountPin>, Option<u32>)>,
    pub(crate) ended_heaps: EndedHeaps,
    pub(crate) groups: Vec<Weak<GroupCore>>,
    /// Of tasks that have a timeout and have not passed it, with their ids.
    pub(crate) deadlines: BTreeSet<(Instant, u64)>,
    /// Slots in use, by the id of the group's account.
    slots: BTreeMap<u32, usize>,
}

/// An ended task that may still own bytes.
///
/// It holds no [`TaskCore`], because it can stay for as long as one block of the task does.
pub(crate) struct Ended {
    pub(crate) id: u64,
    pub(crate) kind: TaskKind,
    pub(crate) label: Arc<str>,
    pub(crate) account: Arc<AccountPin>,
    pub(crate) group_id: Option<u32>,
    pub(crate) ended_at: Instant,
    pub(crate) cancelled_at: Option<Instant>,
}

impl Registry {
    pub(crate) fn tasks(&self) -> impl Iterator<Item = &Arc<TaskCore>> {
        self.running.values().chain(self.queued.values())
    }

    pub(crate) fn task(&self, id: u64) -> Option<&Arc<TaskCore>> {
        self.running.get(&id).or(self.queued.get(&id))
    }

    pub(crate) fn running_within(
        &self,
        level: &Account,
    ) -> impl Iterator<Item = &Arc<TaskCore>> + Clone {
        self.running.values().filter(move |task| task.account.is_within(level))
    }

    pub(crate) fn live_groups(&self) -> impl Iterator<Item = Arc<GroupCore>> {
        self.groups.iter().filter_map(Weak::upgrade)
    }

    pub(crate) fn running_slots(&self, group: &GroupCore) -> usize {
        self.slots.get(&group.account.id()).copied().unwrap_or(0)
    }

    pub(crate) fn has_slot_for(&self, task: &TaskCore) -> bool {
        task.group.as_ref().is_none_or(|group| {
            let settings = group.settings.lock();
            let wanted = self.running_slots(group) + settings.slots_taken(task.slots);
            settings.max_concurrency.is_none_or(|cap| wanted <= cap)
        })
    }

    pub(crate) fn queue(&mut self, task: &Arc<TaskCore>) {
        self.queued.insert(task.id, Arc::clone(task));
        self.deadlines.extend(task.deadline().map(|deadline| (deadline, task.id)));
    }

    pub(crate) fn start(&mut self, task: &Arc<TaskCore>) {
        self.queued.remove(&task.id);
        self.running.insert(task.id, Arc::clone(task));
        if let Some(group) = &task.group {
            let slots = group.settings.lock().slots_taken(task.slots);
            *self.slots.entry(group.account.id()).or_default() += slots;
            self.set_share(task);
            self.reshare_if_dynamic(group);
        }
    }

    pub(crate) fn end(&mut self, task: &TaskCore, now: Instant) {
        // Two for each one added, so that the list shrinks while tasks come and go.
        self.forget_ended(2);
        self.queued.remove(&task.id);
        if let Some(deadline) = task.deadline() {
            self.deadlines.remove(&(deadline, task.id));
        }
        if let (Some(_), Some(group)) = (self.running.remove(&task.id), &task.group) {
            match self.running_slots(group) - group.settings.lock().slots_taken(task.slots) {
                0 => self.slots.remove(&group.account.id()),
                slots => self.slots.insert(group.account.id(), slots),
            };
            self.reshare_if_dynamic(group);
        }
        task.account.set_sampling(false);
        task.heap().into_iter().for_each(|heap| self.ended_heaps.push(heap));
        if task.has_heir {
            return self.unlist(&task.account, task.group_id());
        }
        if self.ended.len() >= 2 * LISTED_ENDED_TASKS {
            // The accounts of the others retire, and their group or the root adopts their blocks.
            self.ended
                .make_contiguous()
                .sort_by_cached_key(|ended| Reverse(ended.account.held_bytes()));
            for ended in self.ended.split_off(LISTED_ENDED_TASKS) {
                self.unlist(&ended.account, ended.group_id);
            }
        }
        self.ended.push_back(Ended {
            id: task.id,
            kind: task.kind,
            label: task.label[..task.label.floor_char_boundary(ENDED_LABEL_BYTES)].into(),
            account: Arc::clone(&task.account),
            group_id: task.group_id(),
            ended_at: now,
            cancelled_at: task.cancelled_at(),
        });
    }

    fn unlist(&mut self, account: &Arc<AccountPin>, group_id: Option<u32>) {
        if self.unlisted.len() == self.unlisted.capacity() {
            self.forget_unlisted();
        }
        self.unlisted.push((Arc::downgrade(account), group_id));
    }

    pub(crate) fn forget_unlisted(&mut self) {
        self.unlisted.retain(|(account, _)| account.strong_count() > 0);
        self.unlisted.shrink_to(2 * self.unlisted.len());
        self.unlisted.reserve(self.unlisted.len());
    }

    /// Looks at up to `count` ended tasks, and forgets those that can never own a byte again.
    pub(crate) fn forget_ended(&mut self, count: usize) {
        for _ in 0..count.min(self.ended.len()) {
            let kept = self.ended.pop_front().filter(|ended| {
                Arc::strong_count(&ended.account) > 1 || ended.account.flushed_bytes() > 0
            });
            self.ended.extend(kept);
        }
    }

    fn set_share(&self, task: &TaskCore) {
        if let Some(group) = &task.group {
            let (limit_bytes, running_slots) = (group.account.limit(), self.running_slots(group));
            let share = group.settings.lock().share_bytes(limit_bytes, task.slots, running_slots);
            task.account.share_bytes.store(share, Relaxed);
        }
    }

    fn reshare_if_dynamic(&self, group: &GroupCore) {
        if group.settings.lock().slot_policy == SlotPolicy::Dynamic {
            self.running_within(&group.account).for_each(|task| self.set_share(task));
        }
    }

    pub(crate) fn resize(&self, limit_bytes: usize) {
        self.live_groups().for_each(|group| group.resize(limit_bytes));
        self.tasks().for_each(|task| task.resize_batch(limit_bytes));
        self.running.values().for_each(|task| self.set_share(task));
    }
}
