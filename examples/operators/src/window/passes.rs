//! Runs all functions of a window in step. Each is a *pass* over the backlog with its own cursors.

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Schema};

use super::aggregate::AggregatePass;
use super::backlog::{Backlog, Cursor, Needs};
use super::chunk::Chunk;
use super::custom::CustomPass;
use super::extreme::ExtremePass;
use super::frame::Frames;
use super::function::{Function, WindowCall};
use super::nth::NthPass;
use super::ranking::RankingPass;
use super::results::Results;
use crate::error::{OperatorError, Outcome, Result};

enum Pass {
    Ranking(RankingPass),
    Nth(Box<NthPass>),
    Extreme(Box<ExtremePass>),
    Aggregate(Box<AggregatePass>),
    Custom(Box<CustomPass>),
}

impl Pass {
    fn new(call: &WindowCall, frames: &mut Frames, needs: &mut Needs<'_>) -> Result<Self> {
        Ok(match &call.function {
            Function::Ranking(ranking) => Self::Ranking(RankingPass::new(*ranking, frames, needs)?),
            Function::Nth { default, .. } if default.len() != 1 => {
                return Err(OperatorError::InvalidPlan("a default must be one value"));
            }
            Function::Nth { argument, frame, nth, ignores_nulls, default } => Self::Nth(Box::new(
                NthPass::new(argument, frame, *nth, *ignores_nulls, default, frames, needs)?,
            )),
            Function::Extreme { argument, frame, descending } => {
                let data_type = call.field.data_type();
                let pass = ExtremePass::new(argument, frame, *descending, data_type, frames, needs);
                Self::Extreme(Box::new(pass?))
            }
            Function::Aggregate { arguments, frame, accumulator } => {
                let pass = AggregatePass::new(arguments, frame, accumulator.make(), frames, needs);
                Self::Aggregate(Box::new(pass?))
            }
            Function::Custom { arguments, row_bytes, evaluator } => {
                let pass = CustomPass::new(arguments, *row_bytes, evaluator.make(), needs);
                Self::Custom(Box::new(pass?))
            }
        })
    }

    /// The results of one or more rows of the current chunk, of which `from` is the first.
    async fn results(
        &mut self,
        frames: &Frames,
        from: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<Results> {
        match self {
            Self::Ranking(pass) => Ok(pass.results(frames, from)),
            Self::Nth(pass) => pass.results(frames, from, backlog).await,
            Self::Extreme(pass) => pass.results(frames, from, backlog).await,
            Self::Aggregate(pass) => pass.results(frames, from, backlog).await,
            Self::Custom(pass) => pass.results(frames.places.len() - from, backlog).await,
        }
    }
}

pub(super) struct Passes {
    current: Cursor,
    frames: Frames,
    /// Each with the type of its column, and its results that have not been given out.
    passes: Vec<(Pass, DataType, Results)>,
}

impl Passes {
    pub(super) fn bind<'a>(input: &'a Schema, calls: &[WindowCall]) -> Result<(Self, Needs<'a>)> {
        let (mut frames, mut needs) = (Frames::default(), Needs::new(input));
        let bind = |call: &WindowCall| {
            let pass = Pass::new(call, &mut frames, &mut needs)?;
            Ok((pass, call.field.data_type().clone(), Results::default()))
        };
        let passes = calls.iter().map(bind).collect::<Result<_>>()?;
        Ok((Self { current: needs.cursor().with_payload(), frames, passes }, needs))
    }

    /// Makes the next chunk the current one, and returns it.
    pub(super) async fn next_chunk(&mut self, backlog: &mut Backlog<'_>) -> Outcome<Option<Chunk>> {
        let row = self.current.chunk.rows.end;
        if !backlog.seek(&mut self.current, row).await? {
            return Ok(None);
        }
        self.frames.advance(&self.current.chunk, backlog).await?;
        Ok(Some(self.current.chunk.clone()))
    }

    /// A column for each function, for as many rows from `from` as fill a batch, and their count.
    pub(super) async fn results_from(
        &mut self,
        from: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<(usize, Vec<ArrayRef>)> {
        let (mut rows, mut bytes) = (self.frames.places.len() - from, 0);
        for (pass, data_type, results) in &mut self.passes {
            if results.is_empty() {
                *results = pass.results(&self.frames, from, backlog).await?.typed_as(data_type)?;
            }
            let fitting = results.fitting(rows, backlog.resources.batch_bytes());
            (rows, bytes) = (fitting.0, bytes + fitting.1);
        }
        let _room = backlog.context.reserve(|| bytes).await?;
        let columns = self.passes.iter_mut().map(|(_, _, results)| results.take(rows));
        Ok((rows, columns.collect::<Result<_>>()?))
    }
}
