//! Cuts the pairs of two batches into tiles: batches of pairs, sized by their bytes.
//!
//! Pairs come in the order of their probe rows. So the build columns of every tile are one
//! sequence repeated, which is made once, and only the probe columns are copied for each tile.

use std::cell::LazyCell;
use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, NullBufferBuilder, PrimitiveArray, UInt32Array,
    downcast_primitive_array,
};
use arrow::compute::{take, take_arrays};

use crate::error::Result;
use crate::resources::Resources;
use crate::rows::row_bytes;

/// Some columns of a batch, and what a copy of each of its rows takes.
pub(super) struct SizedColumns {
    columns: Vec<ArrayRef>,
    pub(super) row_bytes: Vec<usize>,
    pub(super) widest_bytes: usize,
}

impl SizedColumns {
    pub(super) fn new(columns: Vec<ArrayRef>, rows: usize) -> Self {
        let row_bytes = row_bytes(&columns, rows);
        Self { widest_bytes: row_bytes.iter().copied().max().unwrap_or(0), columns, row_bytes }
    }

    pub(super) fn columns(&self) -> &[ArrayRef] {
        &self.columns
    }

    pub(super) fn take(&self, rows: Vec<u32>) -> Result<Vec<ArrayRef>> {
        Ok(take_arrays(&self.columns, &UInt32Array::from(rows), None)?)
    }

    /// Each of `rows`, which ascend, `times` in a row.
    fn repeat_each(&self, rows: &[u32], times: usize) -> Result<Vec<ArrayRef>> {
        let first = rows[0] as usize;
        if self.columns.is_empty()
            || times == 1 && rows[rows.len() - 1] as usize - first < rows.len()
        {
            return Ok(slice(&self.columns, first, rows.len()));
        }
        let indices = LazyCell::new(|| UInt32Array::from(runs(rows, times, |row| row)));
        let repeat = |column: &ArrayRef| {
            let column = column.as_ref();
            downcast_primitive_array! {
                column => Ok(repeat_primitive(column, rows, times)),
                _ => Ok(take(column, &*indices, None)?),
            }
        };
        self.columns.iter().map(repeat).collect()
    }
}

fn runs<T: Copy>(rows: &[u32], times: usize, value_of: impl Fn(u32) -> T) -> Vec<T> {
    let mut values = Vec::with_capacity(rows.len() * times);
    rows.iter().for_each(|&row| values.extend(repeat_n(value_of(row), times)));
    values
}

/// Fills whole runs, where `take` would fetch each value and each bit of validity.
fn repeat_primitive<T: ArrowPrimitiveType>(
    column: &PrimitiveArray<T>,
    rows: &[u32],
    times: usize,
) -> ArrayRef {
    let values = runs(rows, times, |row| column.value(row as usize));
    let (mut nulls, is_null) =
        (NullBufferBuilder::new(values.len()), |row| column.is_null(row as usize));
    for alike in rows.chunk_by(|&one, &next| is_null(one) == is_null(next)) {
        match is_null(alike[0]) {
            true => nulls.append_n_nulls(alike.len() * times),
            false => nulls.append_n_non_nulls(alike.len() * times),
        }
    }
    let repeated = PrimitiveArray::<T>::new(values.into(), nulls.finish());
    Arc::new(repeated.with_data_type(column.data_type().clone()))
}

fn slice(columns: &[ArrayRef], start: usize, rows: usize) -> Vec<ArrayRef> {
    columns.iter().map(|column| column.slice(start, rows)).collect()
}

/// The pairs of some probe rows with a range of build rows.
pub(super) struct Tile<'a> {
    probe_rows: &'a [u32],
    build_rows: Range<usize>,
}

impl Tile<'_> {
    pub(super) fn len(&self) -> usize {
        self.probe_rows.len() * self.build_rows.len()
    }

    /// The probe row and the build row of a pair.
    pub(super) fn rows_of(&self, pair: usize) -> (u32, u32) {
        let (pair, width) = (pair as u32, self.build_rows.len() as u32);
        (self.probe_rows[(pair / width) as usize], self.build_rows.start as u32 + pair % width)
    }
}

pub(super) struct Tiles<'a> {
    probe: &'a SizedColumns,
    /// The probe rows that have pairs left. The first has had those before `next_build_row`.
    probe_rows: &'a [u32],
    next_build_row: usize,
    build_rows: usize,
    /// `copies` of the build columns, end to end.
    repeated_build: Vec<ArrayRef>,
    copies: usize,
    most_bytes: usize,
}

impl<'a> Tiles<'a> {
    /// `build` must be within a batch's rows, and not empty. `probe_rows` must ascend.
    pub(super) fn new(
        probe: &'a SizedColumns,
        probe_rows: &'a [u32],
        build: &SizedColumns,
        resources: &Resources,
    ) -> Result<Self> {
        let (build_rows, most_bytes) = (build.row_bytes.len(), resources.batch_bytes());
        let fitting = most_bytes / build.row_bytes.iter().sum::<usize>().max(1);
        let copies = fitting.min(resources.batch_rows() / build_rows).min(probe_rows.len()).max(1);
        let repeated_build = match copies {
            1 => build.columns.clone(),
            _ => build.take(Vec::from_iter(0..build_rows as u32).repeat(copies))?,
        };
        let next_build_row = 0;
        Ok(Self {
            probe,
            probe_rows,
            next_build_row,
            build_rows,
            repeated_build,
            copies,
            most_bytes,
        })
    }

    /// The probe columns and the build columns of `tile`. Each side takes at most a batch's bytes
    /// and one row.
    pub(super) fn columns_of(&self, tile: &Tile<'_>) -> Result<[Vec<ArrayRef>; 2]> {
        let probe = self.probe.repeat_each(tile.probe_rows, tile.build_rows.len())?;
        Ok([probe, slice(&self.repeated_build, tile.build_rows.start, tile.len())])
    }
}

impl<'a> Iterator for Tiles<'a> {
    type Item = Tile<'a>;

    fn next(&mut self) -> Option<Tile<'a>> {
        let bytes_of = |row: &u32| self.probe.row_bytes[*row as usize];
        let fitting = (self.most_bytes / bytes_of(self.probe_rows.first()?).max(1)).max(1);
        let build_rows = self.next_build_row..self.build_rows.min(self.next_build_row + fitting);
        let mut bytes = 0;
        let whole_rows = self.probe_rows.iter().take(self.copies).take_while(|row| {
            bytes += self.build_rows * bytes_of(row);
            bytes <= self.most_bytes
        });
        let (probe_rows, rest) = self.probe_rows.split_at(whole_rows.count().max(1));
        self.next_build_row = build_rows.end % self.build_rows;
        if self.next_build_row == 0 {
            self.probe_rows = rest;
        }
        Some(Tile { probe_rows, build_rows })
    }
}
