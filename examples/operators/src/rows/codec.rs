//! The row format of keys and payloads.
//!
//! A row is a bit for each column that can be null, the columns of fixed width, then the others,
//! each but the last after its length. A null's bytes are zero or absent, so rows of equal values
//! are equal. Nested values are in Arrow's own row format.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, NullArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Decimal128Type, FieldRef};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, SortField};
use memweir::spill::varint;

use super::column::{build_bytes, build_fixed, fixed_values, for_each_value, is_bytes};
use super::encoded::{Encoded, read_varint};
use crate::error::{Result, unsupported};

#[derive(Debug)]
pub(crate) struct RowCodec {
    columns: Vec<Column>,
    /// The caller's own bytes and the null bits.
    header_bytes: usize,
    fixed_bytes: usize,
    last_variable: Option<usize>,
}

#[derive(Debug)]
struct Column {
    data_type: DataType,
    kind: Kind,
    /// Where it starts in a row, if its width is fixed.
    offset: usize,
    null_bit: Option<usize>,
}

#[derive(Debug)]
enum Kind {
    Null,
    Boolean,
    Fixed(usize),
    /// A 128-bit decimal of so few digits that 64 bits hold it.
    ShortDecimal,
    Bytes,
    Nested(RowConverter),
}

impl Kind {
    fn of(field: &FieldRef) -> Result<Self> {
        Ok(match *field.data_type() {
            DataType::Null => Self::Null,
            DataType::Boolean => Self::Boolean,
            DataType::Decimal128(..=18, _) => Self::ShortDecimal,
            DataType::FixedSizeBinary(width @ 1..) => Self::Fixed(width as usize),
            ref data_type if is_bytes(data_type) => Self::Bytes,
            ref data_type => match data_type.primitive_width() {
                Some(width) => Self::Fixed(width),
                None => Self::Nested(
                    RowConverter::new(vec![SortField::new(data_type.clone())])
                        .map_err(|_| unsupported(field, "spilled"))?,
                ),
            },
        })
    }

    fn width(&self) -> Option<usize> {
        match *self {
            Self::Null => Some(0),
            Self::Boolean => Some(1),
            Self::Fixed(width) => Some(width),
            Self::ShortDecimal => Some(8),
            Self::Bytes | Self::Nested(_) => None,
        }
    }
}

impl RowCodec {
    /// Each row starts with `lead_bytes` zeros that are the caller's to use. The value in a null
    /// slot of a field that is not nullable is kept as it is.
    pub(crate) fn new(fields: &[FieldRef], lead_bytes: usize) -> Result<Self> {
        let mut next_bit = 8 * lead_bytes;
        let mut columns = Vec::new();
        for field in fields {
            let kind = Kind::of(field)?;
            let has_bit = field.is_nullable() && !matches!(kind, Kind::Null | Kind::Nested(_));
            columns.push(Column {
                data_type: field.data_type().clone(),
                kind,
                offset: 0,
                null_bit: has_bit.then_some(next_bit),
            });
            next_bit += usize::from(has_bit);
        }
        let header_bytes = next_bit.div_ceil(8);
        let mut fixed_bytes = header_bytes;
        for column in &mut columns {
            column.offset = fixed_bytes;
            fixed_bytes += column.kind.width().unwrap_or(0);
        }
        let last_variable = columns.iter().rposition(|column| column.kind.width().is_none());
        Ok(Self { columns, header_bytes, fixed_bytes, last_variable })
    }

    /// The width of every row, if it is fixed.
    pub(crate) fn width(&self) -> Option<usize> {
        self.last_variable.is_none().then_some(self.fixed_bytes)
    }

    pub(crate) fn encode(&self, arrays: &[ArrayRef], rows: usize, out: &mut Encoded) -> Result<()> {
        let mut variable = Vec::new();
        for (index, (column, array)) in self.columns.iter().zip(arrays).enumerate() {
            let has_length = Some(index) != self.last_variable;
            match &column.kind {
                Kind::Bytes => variable.push((Arc::clone(array), has_length)),
                Kind::Nested(converter) => {
                    let encoded =
                        converter.convert_columns(&[Arc::clone(array)])?.try_into_binary()?;
                    variable.push((Arc::new(encoded), has_length));
                }
                _ => {}
            }
        }
        if variable.is_empty() {
            out.begin_fixed(rows, self.fixed_bytes);
        } else {
            // A null takes one byte for its length, if it has one.
            let mut room = vec![self.fixed_bytes + variable.len() - 1; rows];
            for (array, has_length) in &variable {
                for_each_value(array, |row, value| {
                    room[row] += value.len()
                        + if *has_length { varint::len(value.len() as u128) - 1 } else { 0 };
                });
            }
            out.begin(room.into_iter(), self.fixed_bytes);
        }

        for at in 0..self.header_bytes {
            out.spans.iter().for_each(|&(start, _)| out.bytes[start + at] = 0);
        }
        for (column, array) in self.columns.iter().zip(arrays) {
            column.write_fixed(array, out)?;
            column.write_nulls(array, out);
        }
        for (array, has_length) in &variable {
            for_each_value(array, |row, value| {
                if *has_length {
                    out.push_varint(row, value.len() as u128);
                }
                out.push(row, value);
            });
            if *has_length {
                null_rows(array).into_iter().for_each(|row| out.push_varint(row, 0));
            }
        }
        Ok(())
    }

    pub(crate) fn decode(&self, rows: &[&[u8]]) -> Result<Vec<ArrayRef>> {
        let mut rests: Vec<&[u8]> = match self.last_variable {
            Some(_) => rows.iter().map(|row| &row[self.fixed_bytes..]).collect(),
            None => Vec::new(),
        };
        let decode = |(index, column): (usize, &Column)| {
            let values = match column.kind.width() {
                Some(_) => Vec::new(),
                None if Some(index) == self.last_variable => std::mem::take(&mut rests),
                None => rests.iter_mut().map(split_off_value).collect(),
            };
            Ok(column.read(rows, &values)?)
        };
        self.columns.iter().enumerate().map(decode).collect()
    }
}

fn split_off_value<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let length = read_varint(rest) as usize;
    rest.split_off(..length).unwrap_or_default()
}

fn null_rows(array: &dyn Array) -> Vec<usize> {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    nulls.map_or_else(Vec::new, |nulls| (!nulls.inner()).set_indices().collect())
}

/// Copies the first `KEPT` bytes of each `WIDTH`-byte value to its row.
fn scatter<const WIDTH: usize, const KEPT: usize>(values: &[u8], offset: usize, out: &mut Encoded) {
    if WIDTH == KEPT && out.as_fixed().is_some_and(|(width, _)| width == WIDTH) {
        return out.bytes[..values.len()].copy_from_slice(values);
    }
    let bytes = &mut out.bytes[..];
    for (value, &(start, _)) in values.as_chunks::<WIDTH>().0.iter().zip(&out.spans) {
        bytes[start + offset..][..KEPT].copy_from_slice(&value[..KEPT]);
    }
}

impl Column {
    fn write_fixed(&self, array: &dyn Array, out: &mut Encoded) -> Result<(), ArrowError> {
        let offset = self.offset;
        match self.kind {
            Kind::Fixed(1) => scatter::<1, 1>(&fixed_values(array, 1), offset, out),
            Kind::Fixed(2) => scatter::<2, 2>(&fixed_values(array, 2), offset, out),
            Kind::Fixed(4) => scatter::<4, 4>(&fixed_values(array, 4), offset, out),
            Kind::Fixed(8) => scatter::<8, 8>(&fixed_values(array, 8), offset, out),
            Kind::Fixed(16) => scatter::<16, 16>(&fixed_values(array, 16), offset, out),
            Kind::Fixed(width) => {
                for (row, value) in fixed_values(array, width).chunks_exact(width).enumerate() {
                    out.get_mut(row)[offset..][..width].copy_from_slice(value);
                }
            }
            Kind::ShortDecimal => {
                // Arrow does not enforce a precision, and a value past it must not be cut short.
                let decimals = array.as_primitive::<Decimal128Type>();
                let all_fit = decimals
                    .values()
                    .iter()
                    .fold(true, |fit, &value| fit & (i128::from(value as i64) == value));
                if !all_fit {
                    decimals.validate_decimal_precision(decimals.precision())?;
                }
                scatter::<16, 8>(&fixed_values(array, 16), offset, out);
            }
            Kind::Boolean => {
                let values = array.as_boolean().values().iter().enumerate();
                values.for_each(|(row, value)| out.get_mut(row)[offset] = value.into());
            }
            Kind::Null | Kind::Bytes | Kind::Nested(_) => {}
        }
        Ok(())
    }

    fn write_nulls(&self, array: &dyn Array, out: &mut Encoded) {
        let Some(bit) = self.null_bit else { return };
        for row in null_rows(array) {
            let row = out.get_mut(row);
            row[bit / 8] |= 1 << (bit % 8);
            row[self.offset..][..self.kind.width().unwrap_or(0)].fill(0);
        }
    }

    /// `values` are its own bytes in each of `rows`, if its width varies.
    fn read(&self, rows: &[&[u8]], values: &[&[u8]]) -> Result<ArrayRef, ArrowError> {
        let bits = |at: usize, mask: u8| {
            BooleanBuffer::collect_bool(rows.len(), |row| rows[row][at] & mask == 0)
        };
        let nulls = self.null_bit.map(|bit| NullBuffer::new(bits(bit / 8, 1 << (bit % 8))));
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let fixed = rows.iter().map(|row| &row[self.offset..]);
        match &self.kind {
            Kind::Null => Ok(Arc::new(NullArray::new(rows.len()))),
            Kind::Boolean => Ok(Arc::new(BooleanArray::new(!&bits(self.offset, 1), nulls))),
            Kind::Fixed(width) => build_fixed(&self.data_type, *width, fixed, nulls),
            Kind::ShortDecimal => {
                let widen = |bytes: &[u8]| {
                    bytes.first_chunk().map_or(0, |&bytes| i64::from_le_bytes(bytes).into())
                };
                Ok(Arc::new(
                    Decimal128Array::new(fixed.map(widen).collect(), nulls)
                        .with_data_type(self.data_type.clone()),
                ))
            }
            Kind::Bytes => build_bytes(&self.data_type, values, nulls),
            Kind::Nested(converter) => {
                let parser = converter.parser();
                Ok(converter
                    .convert_rows(values.iter().map(|value| parser.parse(value)))?
                    .remove(0))
            }
        }
    }
}
