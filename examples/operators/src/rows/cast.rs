//! Casts that lose no value, to and from dictionaries and runs at any depth.

use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, UInt32Array, make_array};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::fast::RandomState;

use super::nested::compacted;
use crate::map::map_children;

/// A cast that fails where Arrow's would put a null. Nested types are matched by position, and a
/// dictionary or a run may hold any type.
///
/// # Errors
/// `DictionaryKeyOverflowError` and `RunEndIndexOverflowError` mean that fewer rows may succeed.
pub fn cast_exactly(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    match to {
        _ if column.data_type() == to => Ok(Arc::clone(column)),
        DataType::Dictionary(keys, values) => dictionary(column, to, keys, values),
        DataType::RunEndEncoded(ends, values) => {
            runs(column, to, ends.data_type(), values.data_type())
        }
        _ if to.is_nested() && discriminant(column.data_type()) == discriminant(to) => {
            cast_children(column, to, cast_exactly)
        }
        _ => cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() }),
    }
}

/// Casts between two nested types of one kind, by applying `cast` to the children in order.
///
/// Arrow cannot cast inside a union, and casts all the elements under a slice of a list. So these
/// rows are copied out first.
pub(crate) fn cast_children(
    column: &ArrayRef,
    to: &DataType,
    cast: fn(&ArrayRef, &DataType) -> Result<ArrayRef, ArrowError>,
) -> Result<ArrayRef, ArrowError> {
    let data = compacted(column)?.to_data();
    let mut child_types = Vec::new();
    map_children(&Arc::new(Field::new("", to.clone(), true)), &mut |child| {
        child_types.push(child.data_type().clone());
        Arc::clone(child)
    });
    let children = data.child_data().iter().zip(&child_types);
    let children = children.map(|(child, to)| Ok(cast(&make_array(child.clone()), to)?.to_data()));
    let children = children.collect::<Result<_, ArrowError>>()?;
    Ok(make_array(data.into_builder().data_type(to.clone()).child_data(children).build()?))
}

/// Bytes that are equal where the values are identical.
fn identities(column: &ArrayRef) -> Result<Rows, ArrowError> {
    RowConverter::new(vec![SortField::new(column.data_type().clone())])?
        .convert_columns(std::slice::from_ref(column))
}

fn values_at(column: &ArrayRef, rows: Vec<u32>, to: &DataType) -> Result<ArrayData, ArrowError> {
    Ok(cast_exactly(&take(column, &UInt32Array::from(rows), None)?, to)?.to_data())
}

fn narrowed(numbers: UInt32Array, to: &DataType) -> Option<ArrayData> {
    cast_exactly(&(Arc::new(numbers) as ArrayRef), to).ok().map(|numbers| numbers.to_data())
}

fn dictionary(
    column: &ArrayRef,
    to: &DataType,
    key_type: &DataType,
    value_type: &DataType,
) -> Result<ArrayRef, ArrowError> {
    let (identities, nulls) = (identities(column)?, column.logical_nulls());
    let (mut known, mut first_rows) = (HashMap::with_hasher(RandomState::default()), Vec::new());
    let keys = identities.iter().enumerate().map(|(row, identity)| {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return 0;
        }
        *known.entry(identity).or_insert_with(|| {
            first_rows.push(row as u32);
            first_rows.len() as u32 - 1
        })
    });
    let keys = narrowed(UInt32Array::new(keys.collect(), nulls), key_type);
    let keys = keys.ok_or(ArrowError::DictionaryKeyOverflowError)?.into_builder();
    let values = values_at(column, first_rows, value_type)?;
    Ok(make_array(keys.data_type(to.clone()).add_child_data(values).build()?))
}

fn runs(
    column: &ArrayRef,
    to: &DataType,
    end_type: &DataType,
    value_type: &DataType,
) -> Result<ArrayRef, ArrowError> {
    let (identities, rows) = (identities(column)?, column.len());
    let ends =
        (1..=rows).filter(|&end| end == rows || identities.row(end - 1) != identities.row(end));
    let ends: Vec<_> = ends.map(|end| end as u32).collect();
    let values = values_at(column, ends.iter().map(|end| end - 1).collect(), value_type)?;
    let ends = narrowed(ends.into(), end_type).ok_or(ArrowError::RunEndIndexOverflowError)?;
    Ok(make_array(ArrayData::builder(to.clone()).len(rows).child_data(vec![ends, values]).build()?))
}
