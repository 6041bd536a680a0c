//! Cuts a page down to some of its rows.
//!
//! Some writers give a column one page for a whole row group. With hundreds of columns, a page of each
//! is then more than a decoder can hold.

use std::ops::Range;

use memweir::spill::varint;
use parquet_rs::basic::{Encoding, Type};
use parquet_rs::column::page::Page;
use parquet_rs::schema::types::ColumnDescriptor;

use super::encodings::{Sections, entry_lengths, keys};
use super::rows::shared_rows;

/// A page with only `rows` of `page`, which is of a column without lists. It is `None` for an encoding
/// that cannot be cut, and for damage.
pub(super) fn trimmed(page: &Page, column: &ColumnDescriptor, rows: Range<usize>) -> Option<Page> {
    let Sections { definitions, values, .. } = Sections::of(page, column).ok()?;
    let highest = u8::try_from(column.max_def_level()).ok()?;
    let (mut buf, mut row, mut skipped, mut kept) = (Vec::new(), 0_usize, 0, 0);
    for (level, count) in definitions {
        let run = row..row.saturating_add(count);
        let shared = shared_rows(&run, &rows);
        if level == usize::from(highest) {
            skipped += shared_rows(&run, &(0..rows.start));
            kept += shared;
        }
        if highest > 0 && shared > 0 {
            push_varint(&mut buf, shared << 1);
            buf.push(level as u8);
        }
        row = run.end;
        if row >= rows.end {
            break;
        }
    }
    let def_levels_byte_len = (row >= rows.end).then_some(buf.len() as u32)?;
    match page.encoding() {
        Encoding::PLAIN => buf.extend(values.get(plain_range(values, column, skipped, kept)?)?),
        Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY => {
            let width = values.first().copied().filter(|&width| width <= 32)?;
            push_keys(&mut buf, keys(values).skip(skipped), kept, width)?;
        }
        _ => return None,
    }
    Some(Page::DataPageV2 {
        buf: buf.into(),
        num_values: rows.len() as u32,
        encoding: page.encoding(),
        num_nulls: (rows.len() - kept) as u32,
        num_rows: rows.len() as u32,
        def_levels_byte_len,
        rep_levels_byte_len: 0,
        is_compressed: false,
        statistics: None,
    })
}

/// Where `kept` values are that come after `skipped` others.
fn plain_range(
    values: &[u8],
    column: &ColumnDescriptor,
    skipped: usize,
    kept: usize,
) -> Option<Range<usize>> {
    let width = match column.physical_type() {
        Type::INT32 | Type::FLOAT => 4,
        Type::INT64 | Type::DOUBLE => 8,
        Type::INT96 => 12,
        Type::BYTE_ARRAY => {
            let mut sizes = entry_lengths(values).map(|length| 4 + length as usize);
            let start: usize = sizes.by_ref().take(skipped).sum();
            return Some(start..start + sizes.take(kept).sum::<usize>());
        }
        // Booleans are small already, and some writers put a length before values of a fixed one.
        Type::BOOLEAN | Type::FIXED_LEN_BYTE_ARRAY => return None,
    };
    Some(skipped * width..(skipped + kept) * width)
}

/// Appends the first `count` of `keys` as one bit-packed run, which is padded to groups of eight.
fn push_keys(
    buf: &mut Vec<u8>,
    mut keys: impl Iterator<Item = usize>,
    count: usize,
    width: u8,
) -> Option<()> {
    buf.push(width);
    push_varint(buf, count.div_ceil(8) << 1 | 1);
    let (mut word, mut bits) = (0_u64, 0);
    for at in 0..count.next_multiple_of(8) {
        word |= (if at < count { keys.next()? as u64 } else { 0 }) << bits;
        bits += width;
        while bits >= 8 {
            buf.push(word as u8);
            (word, bits) = (word >> 8, bits - 8);
        }
    }
    Some(())
}

fn push_varint(buf: &mut Vec<u8>, number: usize) {
    let mut bytes = [0; varint::len(u64::MAX as u128)];
    let length = varint::write(number as u128, &mut bytes);
    buf.extend(&bytes[..length]);
}
