//! Carries errors between the two libraries, so that a host sees each as what it was.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use memweir::spill::SpillError;
use memweir::{Error, MemoryError};
use memweir_operators::OperatorError;

/// One of DataFusion's errors on its way through memweir's drivers, each of which reports it.
#[derive(Debug)]
struct Carried(Arc<DataFusionError>);

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Carried {}

pub(crate) fn to_memweir(error: DataFusionError) -> Error {
    Error::operator(Carried(Arc::new(error)))
}

pub(crate) fn to_arrow(error: DataFusionError) -> ArrowError {
    ArrowError::ExternalError(Box::new(Carried(Arc::new(error))))
}

pub(crate) fn to_datafusion(error: impl Into<Error>) -> DataFusionError {
    match error.into() {
        error @ (Error::Memory(_)
        | Error::Spill(
            SpillError::QuotaExceeded { .. }
            | SpillError::DiskFull { .. }
            | SpillError::TooManyOpenFiles { .. },
        )) => DataFusionError::ResourcesExhausted(error.to_string()),
        Error::Operator(ref error) if let Some(Carried(error)) = carried(&**error) => {
            DataFusionError::Shared(Arc::clone(error))
        }
        error => DataFusionError::External(Box::new(error)),
    }
}

fn carried<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Carried> {
    match error.downcast_ref() {
        Some(OperatorError::Arrow(ArrowError::ExternalError(error))) => error.downcast_ref(),
        _ => error.downcast_ref(),
    }
}

/// A plain `ResourcesExhausted` if that is what `error` comes down to, however deep it lies.
pub(crate) fn surface_exhaustion(error: DataFusionError) -> DataFusionError {
    let first: &(dyn StdError + 'static) = &error;
    let mut causes = std::iter::successors(Some(first), |&cause| cause.source());
    let message = causes.find_map(|cause| match cause.downcast_ref() {
        Some(DataFusionError::ResourcesExhausted(message)) => Some(message.clone()),
        _ => cause.downcast_ref::<MemoryError>().map(MemoryError::to_string),
    });
    message.map_or(error, DataFusionError::ResourcesExhausted)
}
