//! The arbiter's choices, as functions from numbers to a decision.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Revocation starts when commitments pass this part of a limit.
pub(crate) const fn pressure_bytes(limit_bytes: usize) -> usize {
    limit_bytes - limit_bytes / 10
}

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
pub(super) struct Suspect {
    pub(super) id: u64,
    pub(super) bytes: usize,
    pub(super) overcommit_bytes: usize,
}

/// The largest overcommitter, else the largest task, else the youngest. Nobody, if cancelling all
/// of them would not free `needed_bytes`.
pub(super) fn choose_victim(
    suspects: impl Iterator<Item = Suspect>,
    needed_bytes: usize,
) -> Option<u64> {
    let mut total_bytes = 0;
    let victim = suspects
        .inspect(|suspect| total_bytes += suspect.bytes)
        .max_by_key(|suspect| (suspect.overcommit_bytes, suspect.bytes, suspect.id))?;
    (needed_bytes > 0 && total_bytes >= needed_bytes).then_some(victim.id)
}

/// A task that holds memory, and the limits that it would give it back to.
#[derive(Clone, Debug)]
pub(super) struct Holding {
    pub(super) bytes: usize,
    pub(super) levels: [Option<u32>; 2],
    /// It runs in a group, whose other tasks' shares grow when it ends.
    pub(super) has_slot: bool,
    /// It can get to its end without any wait being granted.
    pub(super) is_moving: bool,
}

/// What a waiting task needs other tasks to get out of its way.
#[derive(Clone, Copy, Debug)]
pub(super) enum Obstacle {
    /// Its own limit or fixed share, in which no other task can make room.
    Own,
    /// Its dynamic share of this group.
    Share(u32),
    Limit {
        level: u32,
        limit_bytes: usize,
        need_bytes: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Wait {
    pub(super) task: u64,
    pub(super) obstacle: Obstacle,
}

/// A wait that would not end even if every task that can move ran to its end, and the bytes it
/// would lack then. On return, `is_moving` marks every task that could get there.
///
/// Only the bytes of tasks that stand still are added up: the others' change while they are read.
pub(super) fn find_deadlock(
    tasks: &mut BTreeMap<u64, Holding>,
    waits: &[Wait],
) -> Option<(usize, usize)> {
    loop {
        let (mut pinned, mut freed_slots) = (BTreeMap::<u32, usize>::new(), BTreeSet::new());
        for task in tasks.values() {
            for &level in task.levels.iter().flatten() {
                if !task.is_moving {
                    *pinned.entry(level).or_default() += task.bytes;
                } else if task.has_slot {
                    freed_slots.insert(level);
                }
            }
        }
        let missing_bytes = |wait: &Wait| match wait.obstacle {
            Obstacle::Own => usize::MAX,
            Obstacle::Share(group) if freed_slots.contains(&group) => 0,
            Obstacle::Share(_) => usize::MAX,
            Obstacle::Limit { level, limit_bytes, need_bytes } => {
                (pinned.get(&level).unwrap_or(&0) + need_bytes).saturating_sub(limit_bytes)
            }
        };
        let mut unblocked_any = false;
        for wait in waits.iter().filter(|wait| missing_bytes(wait) == 0) {
            if let Some(task) = tasks.get_mut(&wait.task) {
                unblocked_any |= !std::mem::replace(&mut task.is_moving, true);
            }
        }
        if !unblocked_any {
            let is_stuck = |wait: &Wait| tasks.get(&wait.task).is_some_and(|task| !task.is_moving);
            // A task that fails whatever the others do goes first: its memory may save them.
            return (waits.iter().enumerate())
                .filter(|(_, wait)| is_stuck(wait))
                .min_by_key(|(_, wait)| !matches!(wait.obstacle, Obstacle::Own))
                .map(|(index, wait)| (index, missing_bytes(wait)));
        }
    }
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
        let suspect = |id, bytes, overcommit_bytes| Suspect { id, bytes, overcommit_bytes };
        let honest = [suspect(1, 70, 0), suspect(2, 20, 0)];
        assert_eq!(choose_victim(honest.into_iter(), 90), Some(1));
        assert_eq!(choose_victim(honest.into_iter(), 91), None);
        assert_eq!(choose_victim(honest.into_iter(), 0), None);
        assert_eq!(choose_victim(honest.into_iter().chain([suspect(3, 9, 1)]), 5), Some(3));
    }

    #[test]
    fn a_chain_of_waits_behind_a_moving_task_is_no_deadlock() {
        let deadlock = |third_moves, waits: &[Wait]| {
            let all = [(50, None, false), (30, Some(1), false), (10, Some(1), third_moves)];
            let all = all.map(|(bytes, group, is_moving)| Holding {
                bytes,
                levels: [Some(0), group],
                has_slot: group.is_some(),
                is_moving,
            });
            find_deadlock(&mut (1..).zip(all).collect(), waits)
        };
        let wait = |task, obstacle| Wait { task, obstacle };
        let root = |need_bytes| Obstacle::Limit { level: 0, limit_bytes: 90, need_bytes };
        let in_group = wait(2, Obstacle::Limit { level: 1, limit_bytes: 40, need_bytes: 10 });
        assert_eq!(deadlock(true, &[wait(1, root(40)), in_group]), None);
        assert_eq!(deadlock(false, &[wait(1, root(40)), in_group]), Some((0, 40)));
        assert_eq!(deadlock(true, &[in_group, wait(1, root(41))]), Some((1, 1)));
        assert_eq!(deadlock(true, &[wait(2, Obstacle::Share(1))]), None);
        assert!(deadlock(false, &[wait(2, Obstacle::Share(1))]).is_some());
        let doomed = wait(2, Obstacle::Own);
        assert_eq!(deadlock(true, &[wait(1, root(40)), doomed]), Some((1, usize::MAX)));
    }
}
