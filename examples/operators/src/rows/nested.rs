//! Reaches the values inside nested types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array, make_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;

use crate::map::{expanded, map_children};

/// The type that a column has in a plan, where dictionaries and runs are replaced by their values.
pub fn expanded_type(data_type: &DataType) -> DataType {
    expanded(&Arc::new(Field::new("", data_type.clone(), true))).data_type().clone()
}

/// `data_type` with `change` applied to each type directly inside it.
fn with_children(data_type: &DataType, mut change: impl FnMut(&DataType) -> DataType) -> DataType {
    let field = map_children(&Arc::new(Field::new("", data_type.clone(), true)), &mut |child| {
        Arc::new(Field::clone(child).with_data_type(change(child.data_type())))
    });
    field.data_type().clone()
}

/// Whether `is_wanted` holds for a type in `data_type` that is not nested.
pub(super) fn has_leaf(data_type: &DataType, is_wanted: &impl Fn(&DataType) -> bool) -> bool {
    if !data_type.is_nested() {
        return is_wanted(data_type);
    }
    let mut is_found = false;
    with_children(data_type, |child| {
        is_found |= has_leaf(child, is_wanted);
        child.clone()
    });
    is_found
}

/// Applies `convert` to each array in `column` that is not nested, in the order of the fields. It must
/// keep their lengths and NULLs, and may change their types. An encoded array counts as not nested.
pub fn map_leaves(
    column: &ArrayRef,
    convert: &mut impl FnMut(&ArrayRef) -> ArrayRef,
) -> Result<ArrayRef, ArrowError> {
    let data_type = column.data_type();
    if !data_type.is_nested()
        || matches!(data_type, DataType::Dictionary(..) | DataType::RunEndEncoded(..))
    {
        return Ok(convert(column));
    }
    let data = compacted(column)?.to_data();
    let children = data
        .child_data()
        .iter()
        .map(|child| Ok(map_leaves(&make_array(child.clone()), convert)?.to_data()));
    let children: Vec<_> = children.collect::<Result<_, ArrowError>>()?;
    let mut types = children.iter().map(|child| child.data_type());
    let data_type =
        with_children(data_type, |old| types.next().map_or_else(|| old.clone(), Clone::clone));
    Ok(make_array(data.into_builder().data_type(data_type).child_data(children).build()?))
}

/// A slice of a list has all the elements under it, and a copy only its own.
pub(super) fn compacted(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    take(column, &UInt32Array::from_iter_values(0..column.len() as u32), None)
}
