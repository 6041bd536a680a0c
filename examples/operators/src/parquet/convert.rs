//! Converts a column between its type in a file and its type in a table, or refuses to.

use std::mem::discriminant;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeBinaryBuilder, IntervalMonthDayNanoArray, StructArray,
    new_null_array,
};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    FieldRef, Fields, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
};
use arrow::error::ArrowError;

use crate::map::expanded;
use crate::rows::{cast_children, cast_exactly};

/// Parquet's INTERVAL: months, days and milliseconds, each in 32 unsigned little-endian bits.
pub(super) const PACKED_INTERVAL: DataType = FixedSizeBinary(12);

const NANOS_PER_MILLI: i64 = 1_000_000;

/// Strings are decoded as views. A batch of them costs little however long they are, and can be
/// cut to size before any is copied.
pub(super) fn as_views(field: &FieldRef) -> FieldRef {
    let data_type = match expanded(field).data_type() {
        Utf8 | LargeUtf8 | Utf8View => Utf8View,
        Binary | LargeBinary | BinaryView => BinaryView,
        _ => return Arc::clone(field),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// The items of any kind of list.
pub(super) fn list_item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => Some(item),
        _ => None,
    }
}

/// Converts a column, as it was decoded from one of a table's files, to its type in the table.
///
/// The fields of structs are matched by name, and those that it lacks are NULL. A value that the
/// type cannot hold exactly is an error.
pub fn convert(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let from = column.data_type();
    match (from, to) {
        _ if from == to => Ok(Arc::clone(column)),
        (Null, _) => Ok(new_null_array(to, column.len())),
        (Dictionary(_, values), _) => convert(&cast_exactly(column, values)?, to),
        (&PACKED_INTERVAL, Interval(IntervalUnit::MonthDayNano)) => Ok(unpack_intervals(column)),
        (Interval(_), &PACKED_INTERVAL) => {
            pack_intervals(&cast_exactly(column, &Interval(IntervalUnit::MonthDayNano))?)
        }
        (Struct(own), Struct(fields)) => convert_struct(column.as_struct(), own, fields),
        // Writers name a map's key and value as they like, so these go by position.
        (Map(..), Map(..)) => {
            cast_children(column, to, |entries, to| cast_children(entries, to, convert))
        }
        _ if let Some(item) = list_item(from) => match to {
            _ if discriminant(from) == discriminant(to) => cast_children(column, to, convert),
            List(_) => convert(&cast_exactly(column, &List(Arc::clone(item)))?, to),
            LargeList(_) => convert(&cast_exactly(column, &LargeList(Arc::clone(item)))?, to),
            _ => cast_exactly(column, to),
        },
        _ => {
            let converted = cast_exactly(column, to)?;
            let may_round =
                (to.is_floating() && !from.is_floating()) || *to == Date32 && *from == Date64;
            if may_round && *cast_exactly(&converted, from)? != **column {
                return Err(ArrowError::CastError(format!(
                    "{to} would round a value of type {from}"
                )));
            }
            Ok(converted)
        }
    }
}

fn convert_struct(
    column: &StructArray,
    own: &Fields,
    fields: &Fields,
) -> Result<ArrayRef, ArrowError> {
    let children = fields.iter().enumerate().map(|(index, field)| {
        // By position first, because a name can repeat.
        let in_place = own.get(index).filter(|own| own.name() == field.name()).map(|_| index);
        match in_place.or_else(|| Some(own.find(field.name())?.0)) {
            Some(index) => convert(column.column(index), field.data_type()),
            None => Ok(new_null_array(field.data_type(), column.len())),
        }
    });
    let (children, nulls) = (children.collect::<Result<_, _>>()?, column.nulls().cloned());
    Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, column.len())?))
}

fn unpack_intervals(column: &ArrayRef) -> ArrayRef {
    let unpack = |bytes: &[u8]| {
        let [months, days, millis] =
            bytemuck::pod_read_unaligned::<[u32; 3]>(bytes).map(u32::from_le);
        IntervalMonthDayNano::new(months as i32, days as i32, i64::from(millis) * NANOS_PER_MILLI)
    };
    Arc::new(IntervalMonthDayNanoArray::from_unary(column.as_fixed_size_binary(), unpack))
}

fn pack_intervals(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let pack = |IntervalMonthDayNano { months, days, nanoseconds }| {
        let millis =
            (nanoseconds % NANOS_PER_MILLI == 0).then_some(nanoseconds / NANOS_PER_MILLI)?;
        Some(
            [months.try_into().ok()?, days.try_into().ok()?, millis.try_into().ok()?]
                .map(u32::to_le),
        )
    };
    let mut packed = FixedSizeBinaryBuilder::with_capacity(column.len(), 12);
    for interval in column.as_primitive::<IntervalMonthDayNanoType>() {
        match interval.map(pack) {
            None => packed.append_null(),
            Some(Some(words)) => packed.append_value(bytemuck::bytes_of(&words))?,
            Some(None) => {
                let limits = "an INTERVAL is not negative, and has under 2^32 whole milliseconds";
                return Err(ArrowError::CastError(limits.to_owned()));
            }
        }
    }
    Ok(Arc::new(packed.finish()))
}
