//! Why an operator stopped.

use std::sync::Arc;

use memweir_tracker::{MemoryError, Task, TaskOutcome};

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
            _ => TaskOutcome::Failed,
        };
        task.fail(outcome, self.clone());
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
