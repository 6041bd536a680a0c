//! The arbiter's choices, as functions from numbers to a decision.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Revocation aims for this part of a limit, so that the next batch does not start another.
pub(super) const fn target_bytes(limit_bytes: usize) -> usize {
    limit_bytes - limit_bytes / 5
}

/// A spill smaller than this costs more than it frees.
pub(super) fn worthwhile_bytes(limit_bytes: usize) -> usize {
    (limit_bytes / 16).min(32 << 20)
}

/// A holder that could give memory back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer<T> {
    pub(super) holder: T,
    pub(super) bytes: usize,
    /// Goes before the others, whatever its size.
    pub(super) first_in_line: bool,
}

/// Who gives how much to reach `goal_bytes`: the largest first, and no more than is needed.
pub(super) fn choose_revocations<T>(
    mut offers: Vec<Offer<T>>,
    goal_bytes: usize,
) -> Vec<(T, usize)> {
    offers.sort_by_key(|offer| Reverse((offer.first_in_line, offer.bytes)));
    let mut remaining = goal_bytes;
    let asks = offers.into_iter().map(|offer| {
        let bytes = offer.bytes.min(remaining);
        remaining -= bytes;
        (offer.holder, bytes)
    });
    asks.filter(|&(_, bytes)| bytes > 0).collect()
}

/// A task that could be cancelled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) id: u64,
    pub(super) bytes: usize,
    pub(super) overcommit_bytes: usize,
}

/// The largest overcommitter, else the largest task, else the youngest. Nobody, if cancelling all
/// of them would not free `needed_bytes`.
pub(super) fn choose_victim(
    candidates: impl Iterator<Item = Candidate>,
    needed_bytes: usize,
) -> Option<u64> {
    let mut total_bytes = 0;
    let victim = candidates
        .inspect(|candidate| total_bytes += candidate.bytes)
        .max_by_key(|candidate| (candidate.overcommit_bytes, candidate.bytes, candidate.id))?;
    (needed_bytes > 0 && total_bytes >= needed_bytes).then_some(victim.id)
}

/// The memory that one task holds, and the ids of the root's and its group's accounts.
#[derive(Clone, Debug)]
pub(super) struct Usage {
    pub(super) bytes: usize,
    pub(super) levels: [Option<u32>; 2],
    /// It runs in a group, whose other tasks' shares grow when it ends.
    pub(super) has_slot: bool,
    /// It can run to its end without any waiting request being granted.
    pub(super) is_runnable: bool,
}

/// The limit that a waiting request does not fit under.
#[derive(Clone, Copy, Debug)]
pub(super) enum Blocker {
    /// Its own limit or fixed share, in which no other task can make room.
    Own,
    /// Its dynamic share of this group.
    Share(u32),
    /// The limit of a group or the root.
    Limit { level: u32, limit_bytes: usize, need_bytes: usize },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Wait {
    pub(super) task: u64,
    pub(super) blocker: Blocker,
}

/// The banker's algorithm: finds the waits that would not end even if every runnable task finished.
/// Returns the index of each, with the bytes that it would still lack. On return, `is_runnable` also
/// marks each task that those finishes would unblock.
///
/// Only blocked tasks' bytes are added up, since the others' change while they are read.
pub(super) fn find_deadlock(
    tasks: &mut BTreeMap<u64, Usage>,
    waits: &[Wait],
) -> Vec<(usize, usize)> {
    let (mut pinned, mut freed_slots) = (BTreeMap::<u32, usize>::new(), BTreeSet::new());
    for task in tasks.values() {
        for &level in task.levels.iter().flatten() {
            if !task.is_runnable {
                *pinned.entry(level).or_default() += task.bytes;
            } else if task.has_slot {
                freed_slots.insert(level);
            }
        }
    }
    let missing_bytes =
        |wait: &Wait, pinned: &BTreeMap<_, usize>, freed: &BTreeSet<_>| match wait.blocker {
            Blocker::Share(group) if freed.contains(&group) => 0,
            Blocker::Own | Blocker::Share(_) => usize::MAX,
            Blocker::Limit { level, limit_bytes, need_bytes } => {
                (pinned.get(&level).unwrap_or(&0) + need_bytes).saturating_sub(limit_bytes)
            }
        };
    // The waits under one limit come to fit in a fixed order, so only the last of each list is tested.
    let mut lists = BTreeMap::<_, Vec<(isize, &Wait)>>::new();
    for wait in waits {
        match wait.blocker {
            Blocker::Own => {}
            Blocker::Share(group) => lists.entry((group, true)).or_default().push((0, wait)),
            Blocker::Limit { level, limit_bytes, need_bytes } => {
                let room_bytes = limit_bytes as isize - need_bytes as isize;
                lists.entry((level, false)).or_default().push((room_bytes, wait));
            }
        }
    }
    lists.values_mut().for_each(|list| list.sort_by_key(|&(room_bytes, _)| room_bytes));
    let mut unblocked_any = true;
    while std::mem::take(&mut unblocked_any) {
        for list in lists.values_mut() {
            while let Some((_, wait)) =
                list.pop_if(|(_, wait)| missing_bytes(wait, &pinned, &freed_slots) == 0)
            {
                let Some(task) = tasks.get_mut(&wait.task).filter(|task| !task.is_runnable) else {
                    continue;
                };
                (task.is_runnable, unblocked_any) = (true, true);
                for &level in task.levels.iter().flatten() {
                    pinned.entry(level).and_modify(|bytes| *bytes -= task.bytes);
                    freed_slots.extend(task.has_slot.then_some(level));
                }
            }
        }
    }
    let is_stuck = |wait: &Wait| tasks.get(&wait.task).is_some_and(|task| !task.is_runnable);
    let mut stuck: Vec<_> = waits.iter().enumerate().filter(|(_, wait)| is_stuck(wait)).collect();
    // A task that fails whatever the others do goes first: its memory may save them.
    stuck.sort_by_key(|(_, wait)| !matches!(wait.blocker, Blocker::Own));
    stuck
        .into_iter()
        .map(|(index, wait)| (index, missing_bytes(wait, &pinned, &freed_slots)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_give_first_and_only_what_is_needed() {
        let offer = |holder, bytes, first_in_line| Offer { holder, bytes, first_in_line };
        let offers = vec![offer('a', 10, false), offer('b', 50, false), offer('c', 30, false)];
        assert_eq!(choose_revocations(offers.clone(), 60), [('b', 50), ('c', 10)]);
        assert_eq!(choose_revocations(offers.clone(), 0), []);
        let offers = [offers, vec![offer('d', 5, true)]].concat();
        assert_eq!(choose_revocations(offers, 20), [('d', 5), ('b', 15)]);
    }

    #[test]
    fn an_overcommitter_goes_before_a_larger_task_and_nobody_goes_in_vain() {
        let candidate = |id, bytes, overcommit_bytes| Candidate { id, bytes, overcommit_bytes };
        let honest = [candidate(1, 70, 0), candidate(2, 20, 0)];
        assert_eq!(choose_victim(honest.into_iter(), 90), Some(1));
        assert_eq!(choose_victim(honest.into_iter(), 91), None);
        assert_eq!(choose_victim(honest.into_iter(), 0), None);
        assert_eq!(choose_victim(honest.into_iter().chain([candidate(3, 9, 1)]), 5), Some(3));
    }

    #[test]
    fn a_chain_of_waits_behind_a_runnable_task_is_no_deadlock() {
        let deadlock = |third_runs, waits: &[Wait]| {
            let all = [(50, None, false), (30, Some(1), false), (10, Some(1), third_runs)];
            let all = all.map(|(bytes, group, is_runnable)| Usage {
                bytes,
                levels: [Some(0), group],
                has_slot: group.is_some(),
                is_runnable,
            });
            find_deadlock(&mut (1..).zip(all).collect(), waits).first().copied()
        };
        let wait = |task, blocker| Wait { task, blocker };
        let root = |need_bytes| Blocker::Limit { level: 0, limit_bytes: 90, need_bytes };
        let in_group = wait(2, Blocker::Limit { level: 1, limit_bytes: 40, need_bytes: 10 });
        assert_eq!(deadlock(true, &[wait(1, root(40)), in_group]), None);
        assert_eq!(deadlock(false, &[wait(1, root(40)), in_group]), Some((0, 40)));
        assert_eq!(deadlock(true, &[in_group, wait(1, root(41))]), Some((1, 1)));
        assert_eq!(deadlock(true, &[wait(2, Blocker::Share(1))]), None);
        assert!(deadlock(false, &[wait(2, Blocker::Share(1))]).is_some());
        let doomed = wait(2, Blocker::Own);
        assert_eq!(deadlock(true, &[wait(1, root(40)), doomed]), Some((1, usize::MAX)));
    }
}
