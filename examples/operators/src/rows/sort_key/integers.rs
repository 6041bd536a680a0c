//! Sort keys of fixed width, for columns that are all integers underneath.
//!
//! A column is a byte that orders its nulls, if it can have any, then its value from the high byte
//! down. The sign bit is flipped, and so is every bit for a descending order. A null's value is zero.

use arrow::array::{Array, ArrayData, ArrayRef, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Field};
use arrow::error::ArrowError;
use memweir::spill::Record;

use super::SortKey;
use crate::rows::fixed_values;

#[derive(Debug)]
pub(super) struct IntegerKeys {
    columns: Vec<Column>,
    pub(super) width: usize,
}

#[derive(Debug)]
struct Column {
    data_type: DataType,
    /// Where its value starts in a key.
    offset: usize,
    width: usize,
    flipped_bits: u128,
    /// The byte before a null's value, if it can be null. Other values follow the other of 0 and 1.
    null_byte: Option<u8>,
}

impl IntegerKeys {
    /// `None` if some field has another type.
    pub(super) fn new<'a>(keys: impl Iterator<Item = (&'a Field, &'a SortKey)>) -> Option<Self> {
        let (mut columns, mut end) = (Vec::new(), 0);
        for (field, key) in keys {
            let data_type = field.data_type().clone();
            let width = data_type.primitive_width().filter(|&width| width <= size_of::<u128>())?;
            if data_type.is_floating() || matches!(data_type, DataType::Interval(_)) {
                return None;
            }
            let sign_bit = u128::from(!data_type.is_unsigned_integer()) << (8 * width - 1);
            let flipped_bits = if key.descending { !sign_bit } else { sign_bit };
            let null_byte = field.is_nullable().then_some(u8::from(!key.nulls_first));
            let offset = end + usize::from(field.is_nullable());
            columns.push(Column { data_type, offset, width, flipped_bits, null_byte });
            end = offset + width;
        }
        Some(Self { columns, width: end })
    }

    /// The keys of `rows` rows, end to end.
    pub(super) fn encode(&self, arrays: &[ArrayRef], rows: usize) -> Vec<u8> {
        let mut keys = vec![0; rows * self.width];
        for (column, array) in self.columns.iter().zip(arrays) {
            let write = match column.width {
                1 => Column::write::<1>,
                2 => Column::write::<2>,
                4 => Column::write::<4>,
                8 => Column::write::<8>,
                _ => Column::write::<16>,
            };
            write(column, array.as_ref(), &mut keys, self.width);
        }
        keys
    }

    pub(super) fn decode(&self, records: &[Record<'_>]) -> Result<Vec<ArrayRef>, ArrowError> {
        self.columns.iter().map(|column| column.read(records)).collect()
    }
}

impl Column {
    fn write<const WIDTH: usize>(&self, array: &dyn Array, keys: &mut [u8], key_width: usize) {
        let (values, offset) = (fixed_values(array, WIDTH), self.offset);
        for (value, key) in
            values.as_chunks::<WIDTH>().0.iter().zip(keys.chunks_exact_mut(key_width))
        {
            let mut bytes = [0; 16];
            bytes[..WIDTH].copy_from_slice(value);
            let bytes = (u128::from_le_bytes(bytes) ^ self.flipped_bits).to_be_bytes();
            key[offset..][..WIDTH].copy_from_slice(&bytes[16 - WIDTH..]);
        }
        let Some(null_byte) = self.null_byte else { return };
        if null_byte == 0 {
            keys.chunks_exact_mut(key_width).for_each(|key| key[offset - 1] = 1);
        }
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
            for start in (!nulls.inner()).set_indices().map(|row| row * key_width + offset) {
                keys[start - 1] = null_byte;
                keys[start..][..WIDTH].fill(0);
            }
        }
    }

    fn read(&self, records: &[Record<'_>]) -> Result<ArrayRef, ArrowError> {
        let flipped = self.flipped_bits;
        let values = match self.width {
            1 => self.gather(records, |bytes| u8::from_be_bytes(bytes) ^ flipped as u8),
            2 => self.gather(records, |bytes| u16::from_be_bytes(bytes) ^ flipped as u16),
            4 => self.gather(records, |bytes| u32::from_be_bytes(bytes) ^ flipped as u32),
            8 => self.gather(records, |bytes| u64::from_be_bytes(bytes) ^ flipped as u64),
            _ => self.gather(records, |bytes| i128::from_be_bytes(bytes) ^ flipped as i128),
        };
        let nulls = self.null_byte.map(|null_byte| {
            let is_valid = |row: usize| records[row].key[self.offset - 1] != null_byte;
            NullBuffer::new(BooleanBuffer::collect_bool(records.len(), is_valid))
        });
        let data = ArrayData::builder(self.data_type.clone()).len(records.len());
        Ok(make_array(data.add_buffer(values).nulls(nulls).build()?))
    }

    #[inline(always)]
    fn gather<T: ArrowNativeType, const WIDTH: usize>(
        &self,
        records: &[Record<'_>],
        read: impl Fn([u8; WIDTH]) -> T,
    ) -> Buffer {
        let value = |record: &Record<'_>| {
            read(record.key[self.offset..].first_chunk().copied().unwrap_or([0; WIDTH]))
        };
        Buffer::from_vec(records.iter().map(value).collect::<Vec<T>>())
    }
}
