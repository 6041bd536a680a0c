//! The arbiter's choices, as functions from numbers to a decision.

use std::cmp::Reverse;
use std::collections::BTreeMap;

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
    /// It can go on without any wait being granted.
    pub(super) is_moving: bool,
}

/// A wait that only other tasks' progress can end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wait {
    pub(super) task: u64,
    /// `None` for a task's own limit, which no other task can make room in.
    pub(super) level: Option<u32>,
    pub(super) missing_bytes: usize,
}

/// The first wait that would not end even if every task that can move ran to its end.
pub(super) fn find_deadlock(mut tasks: BTreeMap<u64, Holding>, waits: &[Wait]) -> Option<usize> {
    let mut coming = BTreeMap::<u32, usize>::new();
    let finish = |task: &Holding, coming: &mut BTreeMap<u32, usize>| {
        task.levels
            .iter()
            .flatten()
            .for_each(|&level| *coming.entry(level).or_default() += task.bytes);
    };
    tasks.values().filter(|task| task.is_moving).for_each(|task| finish(task, &mut coming));
    loop {
        let mut unblocked_any = false;
        for wait in waits {
            let room = wait.level.and_then(|level| coming.get(&level)).copied().unwrap_or(0);
            if let Some(task) = tasks.get_mut(&wait.task)
                && !task.is_moving
                && room >= wait.missing_bytes
            {
                (task.is_moving, unblocked_any) = (true, true);
                finish(task, &mut coming);
            }
        }
        if !unblocked_any {
            return waits
                .iter()
                .position(|wait| tasks.get(&wait.task).is_some_and(|task| !task.is_moving));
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
        let (root, group) = (Some(0), Some(1));
        let holding = |bytes, group, is_moving| Holding { bytes, levels: [root, group], is_moving };
        let tasks = |third_moves| {
            let all = [
                holding(50, None, false),
                holding(30, group, false),
                holding(10, group, third_moves),
            ];
            (1..).zip(all).collect()
        };
        let wait = |task, level, missing_bytes| Wait { task, level, missing_bytes };
        let waits = [wait(1, root, 40), wait(2, group, 10)];
        assert_eq!(find_deadlock(tasks(true), &waits), None);
        assert_eq!(find_deadlock(tasks(false), &waits), Some(0));
        assert_eq!(find_deadlock(tasks(true), &[wait(2, group, 10), wait(1, root, 41)]), Some(1));
        assert_eq!(find_deadlock(tasks(true), &[wait(1, None, 1)]), Some(0));
    }
}
