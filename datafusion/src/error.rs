//! Converts errors between the two libraries, so that a host gets back the original kind.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::object_store::path::Path;
use memweir::spill::SpillError;
use memweir::{Error, MemoryError};
use memweir_operators::OperatorError;

/// A DataFusion error inside a memweir error. It is shared because every driver reports it.
#[derive(Debug)]
struct Wrapped(Arc<DataFusionError>);

impl fmt::Display for Wrapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Wrapped {}

pub(crate) fn to_memweir(error: DataFusionError) -> Error {
    Error::operator(Wrapped(Arc::new(error)))
}

pub(crate) fn to_arrow(error: DataFusionError) -> ArrowError {
    ArrowError::ExternalError(Box::new(Wrapped(Arc::new(error))))
}

pub(crate) fn to_datafusion(error: impl Into<Error>) -> DataFusionError {
    match error.into() {
        error @ (Error::Memory(_)
        | Error::Workspace { .. }
        | Error::Spill(
            SpillError::QuotaExceeded { .. }
            | SpillError::DiskFull { .. }
            | SpillError::TooManyOpenFiles { .. },
        )) => DataFusionError::ResourcesExhausted(error.to_string()),
        Error::Operator(ref error) if let Some(Wrapped(error)) = find_wrapped(&**error) => {
            DataFusionError::Shared(Arc::clone(error))
        }
        error => DataFusionError::External(Box::new(error)),
    }
}

/// Adds `file` to a decoder's message, which does not name it. The error keeps its kind.
pub(crate) fn naming_file(mut error: DataFusionError, file: &Path) -> DataFusionError {
    use ArrowError::{CsvError, IpcError, JsonError, ParquetError, ParseError};
    if let DataFusionError::ArrowError(cause, _) = &mut error
        && let CsvError(text) | IpcError(text) | JsonError(text) | ParquetError(text)
        | ParseError(text) = &mut **cause
    {
        *text = format!("{text} (in {file})");
    }
    error
}

fn find_wrapped<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Wrapped> {
    match error.downcast_ref() {
        Some(OperatorError::Arrow(ArrowError::ExternalError(error))) => error.downcast_ref(),
        _ => error.downcast_ref(),
    }
}

/// A plain `ResourcesExhausted` if any cause of `error` is a lack of memory, and else `error`.
/// `exhausted` makes it of one of memweir's errors.
pub(crate) fn surface_exhaustion(
    error: DataFusionError,
    exhausted: impl Fn(&MemoryError) -> DataFusionError,
) -> DataFusionError {
    let first: &(dyn StdError + 'static) = &error;
    let mut causes = std::iter::successors(Some(first), |&cause| cause.source());
    let exhaustion = causes.find_map(|cause| match cause.downcast_ref() {
        Some(DataFusionError::ResourcesExhausted(message)) => {
            Some(DataFusionError::ResourcesExhausted(message.clone()))
        }
        _ => cause.downcast_ref::<MemoryError>().map(&exhausted),
    });
    exhaustion.unwrap_or(error)
}
