//! The states of some groups, in a host's accumulators, and how many groups to take on at once.
//!
//! Accumulators run in a tracker of their own, which measures them. Their input is decoded in it too,
//! so a state that keeps a slice of a column counts with all that it keeps alive.

use arrow::array::ArrayRef;
use memweir::MemTracker;
use memweir::spill::{OperatorContext, Phase, Record};

use super::feed::{BoundCall, Feed};
use crate::aggregate::function::GroupsAccumulator;
use crate::error::{OperatorError, Outcome, Result};
use crate::resources::Resources;
use crate::rows::cast_exactly;

/// How many new groups one call may get. It starts at one, and at most doubles.
pub(super) struct Pace {
    step_bytes: usize,
    groups: usize,
    /// What each took in the last measurement.
    group_bytes: usize,
}

impl Pace {
    pub(super) fn new(resources: &Resources) -> Self {
        Self { step_bytes: 2 * resources.batch_bytes(), groups: 1, group_bytes: 0 }
    }

    pub(super) fn groups(&self) -> usize {
        self.groups
    }

    /// What to reserve for so many new groups.
    pub(super) fn bytes_for(&self, groups: usize) -> usize {
        2 * groups * self.group_bytes
    }

    pub(super) fn observe(&mut self, groups: usize, bytes: usize) {
        self.group_bytes = bytes / groups.max(1);
        let fitting = self.step_bytes / self.group_bytes.max(1);
        self.groups = fitting.clamp(1, self.groups.max(2 * groups));
    }
}

/// Records of one kind, each with the number of its group.
#[derive(Default)]
pub(super) struct Numbered<'a> {
    pub(super) records: Vec<Record<'a>>,
    pub(super) groups: Vec<usize>,
}

/// What one feed has for some groups.
#[derive(Default)]
pub(super) struct Portion<'a> {
    pub(super) states: Numbered<'a>,
    pub(super) rows: Numbered<'a>,
}

impl Portion<'_> {
    fn bytes(&self) -> usize {
        let records = self.states.records.iter().chain(&self.rows.records);
        records.map(|record| record.key.len() + record.value.len()).sum()
    }
}

/// Takes a call's rows in place of its accumulator, and says whether it did.
pub(super) type Divert<'a> = dyn FnMut(&BoundCall, &[ArrayRef]) -> bool + Send + 'a;

pub(super) struct Groups<'a> {
    feeds: &'a [Feed],
    context: &'a OperatorContext,
    tracker: &'a MemTracker,
    /// For each feed, one for each call. They are made for the first rows.
    accumulators: Vec<Vec<Box<dyn GroupsAccumulator>>>,
    count: usize,
    bytes: usize,
}

impl<'a> Groups<'a> {
    /// `tracker` is a child of the operator's, and may serve other groups between calls.
    pub(super) fn new(
        feeds: &'a [Feed],
        context: &'a OperatorContext,
        tracker: &'a MemTracker,
    ) -> Self {
        Self { feeds, context, tracker, accumulators: Vec::new(), count: 0, bytes: 0 }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a portion for each feed. There are `count` groups afterwards.
    pub(super) async fn add(
        &mut self,
        portions: &[Portion<'_>],
        count: usize,
        pace: &Pace,
        divert: &mut Divert<'_>,
    ) -> Outcome {
        // A state that grows by doubling holds its old buffer and its new one at once.
        let input_bytes: usize = portions.iter().map(Portion::bytes).sum();
        let bytes = 2 * self.bytes + pace.bytes_for(count - self.count) + 3 * input_bytes;
        let (context, tracker) = (self.context, self.tracker);
        let _room = context.reserve_in(tracker, || bytes).await?;
        self.count = count;
        let before = tracker.used_bytes();
        context.timed(Phase::Recover, || tracker.in_scope(|| self.accumulate(portions, divert)))?;
        self.bytes = (self.bytes + tracker.used_bytes()).saturating_sub(before);
        Ok(())
    }

    fn accumulate(&mut self, portions: &[Portion<'_>], divert: &mut Divert<'_>) -> Result<()> {
        for feed in &self.feeds[self.accumulators.len()..] {
            let own = feed.calls.iter().map(|call| call.function.accumulator());
            self.accumulators.push(own.collect::<Result<_, _>>()?);
        }
        let feeds = self.feeds.iter().zip(&mut self.accumulators);
        for ((feed, accumulators), Portion { states, rows }) in feeds.zip(portions) {
            if !states.records.is_empty() {
                let mut columns = feed.decode_states(&states.records)?.into_iter();
                for (call, accumulator) in feed.calls.iter().zip(&mut *accumulators) {
                    let width = call.state_fields.as_ref().map_or(0, Vec::len);
                    let own: Vec<_> = columns.by_ref().take(width).collect();
                    accumulator.merge(&own, &states.groups, self.count)?;
                }
            }
            // Even with no rows, each accumulator must learn how many groups there are.
            let columns = feed.decode(&rows.records)?;
            for (call, accumulator) in feed.calls.iter().zip(accumulators) {
                let (mut arguments, mut groups) = call.select(&columns, &rows.groups)?;
                if divert(call, &arguments) {
                    arguments.iter_mut().for_each(|argument| *argument = argument.slice(0, 0));
                    groups.clear();
                }
                accumulator.update(&arguments, &groups, self.count)?;
            }
        }
        Ok(())
    }

    /// Removes the first `count` groups, and gives the columns of their states.
    pub(super) async fn take_states(
        &mut self,
        count: usize,
        pace: &Pace,
    ) -> Outcome<Vec<ArrayRef>> {
        let (context, bytes) = (self.context, 2 * self.bytes + pace.bytes_for(count));
        let _room = context.reserve(|| bytes).await?;
        let mut columns = Vec::new();
        for accumulator in self.accumulators.iter_mut().flatten() {
            columns.extend(accumulator.take_states(count).map_err(OperatorError::Arrow)?);
        }
        self.count -= count;
        Ok(columns)
    }

    /// The results of the calls, feed by feed.
    pub(super) async fn finish(self) -> Outcome<Vec<ArrayRef>> {
        let Self { feeds, context, accumulators, bytes, .. } = self;
        // A function may copy its state into a value, and that into a column.
        let _room = context.reserve(|| 2 * bytes).await?;
        let calls = feeds.iter().flat_map(|feed| &feed.calls);
        let results = calls.zip(accumulators.into_iter().flatten()).map(|(call, accumulator)| {
            cast_exactly(&accumulator.finish()?, call.field.data_type())
        });
        Ok(results.collect::<Result<_, _>>().map_err(OperatorError::Arrow)?)
    }
}
