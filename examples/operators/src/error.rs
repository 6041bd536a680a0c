//! What can be wrong with a plan, its input or its output.

use std::path::PathBuf;

use arrow::datatypes::{DataType, Schema};
use arrow::error::ArrowError;
use memweir::error::Printable;

/// An error of these operators. While a plan runs it arrives as [`memweir::Error::Operator`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants and their fields")]
pub enum OperatorError {
    #[error("there is no column \"{}\"; the columns are: {}", Printable(name), Printable(&list(columns)))]
    UnknownColumn { name: String, columns: Vec<String> },
    #[error("more than one column is named \"{}\"", Printable(name))]
    AmbiguousColumn { name: String },
    #[error("column \"{}\" has type {}, which cannot be {usage}", Printable(name), Printable(&data_type.to_string()))]
    UnsupportedType { name: String, data_type: DataType, usage: &'static str },
    #[error("cannot compare \"{}\" of type {} with \"{}\" of type {}", Printable(&names[0]), types[0], Printable(&names[1]), types[1])]
    IncomparableTypes { names: [String; 2], types: [DataType; 2] },
    #[error("{0}")]
    InvalidPlan(&'static str),
    #[error("the sum of column \"{}\" does not fit in 38 digits", Printable(name))]
    SumOverflow { name: String },
    #[error("cannot read {}: {}", Printable(&path.to_string_lossy()), Printable(problem))]
    Read { path: PathBuf, problem: String },
    #[error("cannot write {}: {}", Printable(&path.to_string_lossy()), Printable(problem))]
    Write { path: PathBuf, problem: String },
    #[error("{0}")]
    Arrow(#[from] ArrowError),
}

/// A name with a comma in it is quoted, so that it does not read as two.
fn list(names: &[String]) -> String {
    let quote = |name: &String| match name.contains(',') {
        true => format!("\"{}\"", name.replace('"', "\"\"")),
        false => name.clone(),
    };
    names.iter().map(quote).collect::<Vec<_>>().join(", ")
}

impl From<OperatorError> for memweir::Error {
    fn from(error: OperatorError) -> Self {
        Self::operator(error)
    }
}

pub(crate) type Result<T, E = OperatorError> = std::result::Result<T, E>;

/// The result of an operator's body.
pub(crate) type Outcome<T = ()> = std::result::Result<T, memweir::Error>;

pub(crate) fn column_index(schema: &Schema, name: &str) -> Result<usize> {
    let mut found = schema.fields().iter().enumerate().filter(|(_, field)| field.name() == name);
    match (found.next(), found.next()) {
        (Some((index, _)), None) => Ok(index),
        (Some(_), Some(_)) => Err(OperatorError::AmbiguousColumn { name: name.to_owned() }),
        (None, _) => {
            let columns = schema.fields().iter().map(|field| field.name().clone()).collect();
            Err(OperatorError::UnknownColumn { name: name.to_owned(), columns })
        }
    }
}

pub(crate) fn column_indices(schema: &Schema, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
    names.iter().map(|name| column_index(schema, name.as_ref())).collect()
}

pub(crate) fn unsupported(field: &arrow::datatypes::Field, usage: &'static str) -> OperatorError {
    OperatorError::UnsupportedType {
        name: field.name().clone(),
        data_type: field.data_type().clone(),
        usage,
    }
}
