//! Which tasks a request asks for. The server picks them, so that a poll stays small and cheap
//! however many there are.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use alphanumeric_sort::compare_str;
use memweir_tracker::{TaskSnapshot, TaskState};
use serde::{Deserialize, Deserializer, de};

/// The query string of `/snapshot.json`. An empty one selects every task, in full, oldest first.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Selection {
    sort: Column,
    descending: bool,
    /// Part of a label or of a group's name, in any case.
    find: String,
    state: Option<TaskState>,
    /// The most tasks, and the most leftovers.
    limit: Option<usize>,
    /// The only tasks to give with operators and inner trackers. `limit` does not cut them off.
    #[serde(deserialize_with = "ids")]
    open: Option<BTreeSet<u64>>,
    /// More tasks that `limit` does not cut off.
    #[serde(deserialize_with = "ids")]
    keep: Option<BTreeSet<u64>>,
}

/// Each is named after the field that it compares.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Column {
    #[default]
    Id,
    Label,
    Kind,
    State,
    Group,
    UsedBytes,
    PeakBytes,
    LimitBytes,
    ReservedBytes,
    RevocableBytes,
    SpillWrittenBytes,
    SpillReadBytes,
    PausedTime,
    ElapsedTime,
}

fn ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<BTreeSet<u64>>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let ids: Result<_, _> = text.split_terminator(',').map(str::parse::<u64>).collect();
    ids.map(Some).map_err(|_| de::Error::custom("expected task ids with commas between them"))
}

/// Rises with how much attention a state deserves.
fn urgency(state: TaskState) -> u8 {
    match state {
        TaskState::Queued => 1,
        TaskState::Spilling => 2,
        TaskState::Paused => 3,
        TaskState::Cancelled => 4,
        _ => 0,
    }
}

fn group_of(task: &TaskSnapshot) -> &str {
    task.group.as_deref().unwrap_or_default()
}

impl Column {
    fn compare(self, a: &TaskSnapshot, b: &TaskSnapshot) -> Ordering {
        match self {
            Self::Id => a.id.cmp(&b.id),
            Self::Label => compare_str(&a.label, &b.label),
            Self::Kind => (a.kind as u8).cmp(&(b.kind as u8)),
            Self::State => urgency(a.state).cmp(&urgency(b.state)),
            Self::Group => compare_str(group_of(a), group_of(b)),
            Self::UsedBytes => a.used_bytes.cmp(&b.used_bytes),
            Self::PeakBytes => a.peak_bytes.cmp(&b.peak_bytes),
            Self::LimitBytes => a.limit_bytes.cmp(&b.limit_bytes),
            Self::ReservedBytes => a.reserved_bytes.cmp(&b.reserved_bytes),
            Self::RevocableBytes => a.revocable_bytes.cmp(&b.revocable_bytes),
            Self::SpillWrittenBytes => a.spill_written_bytes.cmp(&b.spill_written_bytes),
            Self::SpillReadBytes => a.spill_read_bytes.cmp(&b.spill_read_bytes),
            Self::PausedTime => a.paused_time.cmp(&b.paused_time),
            Self::ElapsedTime => a.elapsed_time.cmp(&b.elapsed_time),
        }
    }
}

impl Selection {
    pub(super) fn limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX)
    }

    pub(super) fn is_open(&self, task: &TaskSnapshot) -> bool {
        self.open.as_ref().is_none_or(|ids| ids.contains(&task.id))
    }

    /// Filters, sorts and cuts `tasks`, and returns how many passed the filter.
    pub(super) fn apply(&self, tasks: &mut Vec<TaskSnapshot>) -> usize {
        let wanted = self.find.trim().to_lowercase();
        let is_found = |text: &String| wanted.is_empty() || text.to_lowercase().contains(&wanted);
        tasks.retain(|task| {
            self.state.is_none_or(|state| state == task.state)
                && (is_found(&task.label) || task.group.as_ref().is_some_and(is_found))
        });
        let matching_tasks = tasks.len();

        // Ties go by id, so that equal rows keep their places from one poll to the next.
        let order = |a: &TaskSnapshot, b: &TaskSnapshot| {
            let order = self.sort.compare(a, b);
            if self.descending { order.reverse() } else { order }.then(a.id.cmp(&b.id))
        };
        if self.limit() < tasks.len() {
            tasks.select_nth_unstable_by(self.limit(), order);
            let kept = || self.open.iter().chain(&self.keep);
            let is_cut = |task: &mut TaskSnapshot| !kept().any(|ids| ids.contains(&task.id));
            tasks.extract_if(self.limit().., is_cut).for_each(drop);
        }
        tasks.sort_unstable_by(order);
        matching_tasks
    }
}
