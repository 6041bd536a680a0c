//! Why an operator stopped.

use std::sync::Arc;

use memweir_tracker::{Bytes, LimitReport, MemoryError, Printable, Task, TaskOutcome};

use crate::storage::SpillError;

/// The failure of an operator, and so of its task. Every driver of the task returns a clone.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Memory was refused, or the task was cancelled.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// Spill storage failed.
    #[error(transparent)]
    Spill(SpillError),
    /// An operator tried to spill in a runtime that has `spill` off.
    #[error("cannot spill: the runtime was built with `spill` off")]
    SpillDisabled,
    /// An operator broke the [`Operator`](crate::Operator) contract, or its driver was dropped.
    #[error("{0}")]
    Driver(&'static str),
    /// An operator's spill needed more memory than it had declared, and a limit refused that.
    #[error(
        "operator \"{}\" needed more than its workspace of {} to spill: {}; give it a larger \
         workspace, or a scratch ratio if the need grows with its state",
        Printable(operator), Bytes(*workspace_bytes), report.facts()
    )]
    Workspace {
        /// The label of its stage.
        operator: Arc<str>,
        /// What was held for it.
        workspace_bytes: usize,
        /// The refusal.
        report: Arc<LimitReport>,
    },
    /// A [collection](crate::collections) cannot store an item, or cannot read it back.
    #[error("cannot store a `{type_name}` in a collection: {}", Printable(problem))]
    Item {
        /// The item's type.
        type_name: &'static str,
        /// What is wrong with it.
        problem: Arc<str>,
    },
    /// A comparison, a fold or a serde implementation panicked in a collection, with this message.
    #[error("a collection's comparison, fold or serde implementation panicked: {}", Printable(.0))]
    Panicked(Arc<str>),
    /// A collection was finished while it could still be filled.
    #[error("cannot finish a collection while it has clones ({clones}); drop them first")]
    StillShared {
        /// How many there were.
        clones: usize,
    },
    /// The operator's own error.
    #[error(transparent)]
    Operator(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an operator's own error, or a message.
    pub fn operator(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Operator(error.into().into())
    }

    /// Why `task` has stopped: the first error of any of its drivers, or else its cancellation.
    pub fn of(task: &Task) -> Option<Self> {
        let cancellation = task.cancellation()?;
        let failure = task.failed_with().and_then(|failure| failure.downcast_ref());
        Some(failure.cloned().unwrap_or(Self::Memory(cancellation)))
    }

    /// Stops the other drivers of `task`, and returns the error that all of them report.
    pub(crate) fn fail(self, task: &Task) -> Self {
        let outcome = match &self {
            Self::Memory(error) => TaskOutcome::of(error),
            Self::Workspace { .. } => TaskOutcome::OutOfMemory,
            _ => TaskOutcome::Failed,
        };
        task.fail(outcome, self.clone());
        // A checkpoint in the spill may have cancelled the task, with an error that names only the limit.
        if matches!(self, Self::Workspace { .. }) && task.failed_with().is_none() {
            return self;
        }
        Self::of(task).unwrap_or(self)
    }
}

impl From<SpillError> for Error {
    fn from(error: SpillError) -> Self {
        match error {
            SpillError::Memory(error) => Self::Memory(error),
            error => Self::Spill(error),
        }
    }
}
