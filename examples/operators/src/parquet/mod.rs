//! Parquet files as the source and the end of a flow.
//!
//! A [`ParquetTable`] unites the files of a folder. What Arrow's types cannot say of a column, such
//! as that it is a GEOMETRY or a pandas index, travels in its field's metadata, and is put back when
//! the field is written.
//!
//! An engine with a scan of its own reads the same table through [`ParquetTable::groups`] and
//! [`convert()`], sizes its batches by [`pages`], and writes with a [`ParquetWriter`].

mod convert;
mod files;
mod footer;
mod footer_parts;
mod group;
mod hint;
mod input;
mod int96;
mod logical;
mod metadata;
pub mod pages;
mod partial;
mod partitions;
mod scan;
mod table;
mod thrift;
mod unite;
mod write;
mod writer;

use std::fmt::Display;
use std::path::Path;

pub use convert::convert;
pub use footer_parts::{decoded_footer_bytes, footer_range};
pub use group::FileGroup;
pub use table::ParquetTable;
pub use write::ParquetOutput;
pub use writer::ParquetWriter;

use crate::error::OperatorError;

fn cannot_read(path: &Path, problem: impl Display) -> OperatorError {
    OperatorError::Read { path: path.to_owned(), problem: problem.to_string() }
}

fn cannot_write(path: &Path, problem: impl Display) -> OperatorError {
    OperatorError::Write { path: path.to_owned(), problem: problem.to_string() }
}
