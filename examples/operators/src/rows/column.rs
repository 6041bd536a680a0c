//! Arrow columns seen as bytes, whatever their logical type.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, BinaryViewArray, GenericBinaryArray, GenericStringArray,
    OffsetSizeTrait, StringViewArray, make_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, i256};
use arrow::error::ArrowError;

/// Whether it is a string or binary of any length, in any layout.
pub(crate) fn is_bytes(data_type: &DataType) -> bool {
    use DataType::{Binary, BinaryView, LargeBinary, LargeUtf8, Utf8, Utf8View};
    matches!(data_type, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView)
}

/// Evaluates `$body` with `$value_at` giving the bytes of a row, in a column for which [`is_bytes`] holds.
macro_rules! with_bytes {
    ($column:expr, |$value_at:ident| $body:expr) => {{
        use arrow::array::AsArray;
        use arrow::datatypes::DataType;
        match $column.data_type() {
            DataType::Utf8 => with_bytes!(@ $value_at = $column.as_string::<i32>(), $body),
            DataType::LargeUtf8 => with_bytes!(@ $value_at = $column.as_string::<i64>(), $body),
            DataType::Utf8View => with_bytes!(@ $value_at = $column.as_string_view(), $body),
            DataType::Binary => with_bytes!(@ $value_at = $column.as_binary::<i32>(), $body),
            DataType::LargeBinary => with_bytes!(@ $value_at = $column.as_binary::<i64>(), $body),
            DataType::BinaryView => with_bytes!(@ $value_at = $column.as_binary_view(), $body),
            _ => {}
        }
    }};
    (@ $value_at:ident = $typed:expr, $body:expr) => {{
        let array = $typed;
        let $value_at = move |row: usize| AsRef::<[u8]>::as_ref(array.value(row));
        $body
    }};
}
pub(crate) use with_bytes;

/// Visits every value that is not null in a column for which [`is_bytes`] holds.
#[inline(always)]
pub(crate) fn for_each_value<'a>(column: &'a dyn Array, mut visit: impl FnMut(usize, &'a [u8])) {
    let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
    let rows = (0..column.len()).filter(|&row| nulls.is_none_or(|nulls| nulls.is_valid(row)));
    with_bytes!(column, |value_at| rows.for_each(|row| visit(row, value_at(row))));
}

/// Builds a column for which [`is_bytes`] holds. A null's value is empty.
pub(crate) fn build_bytes(
    data_type: &DataType,
    values: &[&[u8]],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    fn binary<O: OffsetSizeTrait>(
        values: &[&[u8]],
        nulls: Option<NullBuffer>,
    ) -> Result<GenericBinaryArray<O>, ArrowError> {
        let total = values.iter().map(|value| value.len()).sum();
        O::from_usize(total).ok_or(ArrowError::OffsetOverflowError(total))?;
        let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| value.len()));
        GenericBinaryArray::try_new(offsets, Buffer::from_vec(values.concat()), nulls)
    }
    // One check of the whole buffer is much faster than one for each string.
    Ok(match data_type {
        DataType::Utf8 => {
            Arc::new(GenericStringArray::try_from_binary(binary::<i32>(values, nulls)?)?)
        }
        DataType::LargeUtf8 => {
            Arc::new(GenericStringArray::try_from_binary(binary::<i64>(values, nulls)?)?)
        }
        DataType::Utf8View => Arc::new(StringViewArray::from(
            &GenericStringArray::try_from_binary(binary::<i64>(values, nulls)?)?,
        )),
        DataType::Binary => Arc::new(binary::<i32>(values, nulls)?),
        DataType::LargeBinary => Arc::new(binary::<i64>(values, nulls)?),
        _ => Arc::new(BinaryViewArray::from(&binary::<i64>(values, nulls)?)),
    })
}

/// The values of a column whose values are `width` bytes each, end to end.
pub(crate) fn fixed_values(column: &dyn Array, width: usize) -> Buffer {
    let data = column.to_data();
    data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width)
}

/// Builds a column of fixed width from the first `width` bytes of each value.
#[inline(always)]
pub(crate) fn build_fixed<'a>(
    data_type: &DataType,
    width: usize,
    values: impl ExactSizeIterator<Item = &'a [u8]>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    // Going through a number of the same width gives the buffer the alignment that Arrow requires.
    #[inline(always)]
    fn gather<'a, T: ArrowNativeType, const WIDTH: usize>(
        values: impl Iterator<Item = &'a [u8]>,
        read: impl Fn([u8; WIDTH]) -> T,
    ) -> Buffer {
        Buffer::from_vec(
            values
                .map(|value| read(value.first_chunk().copied().unwrap_or([0; WIDTH])))
                .collect::<Vec<T>>(),
        )
    }
    let rows = values.len();
    let buffer = match width {
        1 => gather(values, u8::from_le_bytes),
        2 => gather(values, u16::from_le_bytes),
        4 => gather(values, u32::from_le_bytes),
        8 => gather(values, u64::from_le_bytes),
        16 => gather(values, i128::from_le_bytes),
        32 => gather(values, i256::from_le_bytes),
        _ => Buffer::from_vec(values.map(|value| &value[..width]).collect::<Vec<_>>().concat()),
    };
    Ok(make_array(
        ArrayData::builder(data_type.clone()).len(rows).add_buffer(buffer).nulls(nulls).build()?,
    ))
}
