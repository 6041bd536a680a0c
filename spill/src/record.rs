//! Key-value records in a [`Block`]: the one form that rows have in memory and on disk.
//!
//! A record is the key's length, the value's length, the key and the value. The lengths are
//! [varints](varint), and the block's [`RowLayout`] leaves out those that are fixed. No record spans
//! two blocks.

use crate::row_layout::RowLayout;
use crate::storage::Block;
use crate::varint;

const LONGEST_HEADER_BYTES: usize = 2 * varint::len(u64::MAX as u128);

/// One row. The toolkit partitions by its key's hash, or sorts by its key's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// What rows are grouped, matched or ordered by.
    pub key: &'a [u8],
    /// The rest of the row.
    pub value: &'a [u8],
}

impl<'a> Record<'a> {
    /// The most bytes that the record takes in a block.
    pub fn max_stored_bytes(&self) -> usize {
        LONGEST_HEADER_BYTES + self.key.len() + self.value.len()
    }

    /// Splits the first record off `bytes`.
    #[inline(always)]
    fn parse(layout: RowLayout, bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (key_bytes, rest) = parse_length(layout.key_bytes(), bytes)?;
        let (value_bytes, rest) = parse_length(layout.value_bytes(), rest)?;
        let (key, rest) = rest.split_at_checked(key_bytes)?;
        let (value, rest) = rest.split_at_checked(value_bytes)?;
        Some((Self { key, value }, rest))
    }
}

#[inline(always)]
fn parse_length(fixed: Option<usize>, bytes: &[u8]) -> Option<(usize, &[u8])> {
    match (fixed, bytes) {
        (Some(width), _) => Some((width, bytes)),
        (None, &[length @ ..0x80, ref rest @ ..]) => Some((length.into(), rest)),
        (None, []) => None,
        (None, _) => parse_long_length(bytes),
    }
}

#[inline(never)]
fn parse_long_length(mut bytes: &[u8]) -> Option<(usize, &[u8])> {
    Some((varint::read(&mut bytes)?.try_into().ok()?, bytes))
}

impl Block {
    /// Appends a record. Returns `false` and changes nothing if there is no room for it, or if it
    /// lacks a width that the block's [layout](Self::layout) fixes.
    #[inline(always)]
    #[must_use = "nothing was appended if this is false"]
    pub fn push_record(&mut self, record: Record<'_>) -> bool {
        let (Record { key, value }, layout) = (record, self.layout());
        let (key_bytes, value_bytes) = (key.len(), value.len());
        match (layout.key_bytes(), layout.value_bytes()) {
            (Some(key_width), Some(value_width)) => {
                key_bytes == key_width && value_bytes == value_width && self.append([key, value])
            }
            (None, None) if (key_bytes | value_bytes) < 0x80 => {
                self.append([&[key_bytes as u8, value_bytes as u8], key, value])
            }
            (Some(width), None) if key_bytes == width && value_bytes < 0x80 => {
                self.append([&[value_bytes as u8], key, value])
            }
            (None, Some(width)) if value_bytes == width && key_bytes < 0x80 => {
                self.append([&[key_bytes as u8], key, value])
            }
            _ => self.push_long_record(record),
        }
    }

    #[inline(never)]
    fn push_long_record(&mut self, Record { key, value }: Record<'_>) -> bool {
        let (mut header, mut end, layout) = ([0; LONGEST_HEADER_BYTES], 0, self.layout());
        for (length, fixed) in
            [(key.len(), layout.key_bytes()), (value.len(), layout.value_bytes())]
        {
            match fixed {
                None => end += varint::write(length as u128, &mut header[end..]),
                Some(width) if width == length => {}
                Some(_) => return false,
            }
        }
        self.append([&header[..end], key, value])
    }

    /// The records of a block that was filled by [`push_record`](Self::push_record) alone.
    ///
    /// ```
    /// use memweir_spill::{Block, Record};
    ///
    /// let mut block = Block::try_with_capacity(4096)?;
    /// let record = Record { key: b"pear", value: &[7; 300] };
    /// assert!(block.push_record(record));
    /// assert!(block.records().eq([record]));
    /// # Ok::<(), memweir_tracker::MemoryError>(())
    /// ```
    #[inline]
    pub fn records(&self) -> Records<'_> {
        self.records_from(0)
    }

    /// The records from one that starts at `offset`, as [`Records::offset`] gave it.
    #[inline]
    pub fn records_from(&self, offset: usize) -> Records<'_> {
        let rest = self.get(offset..).unwrap_or_default();
        Records { rest, block_bytes: self.len(), layout: self.layout() }
    }

    /// The record that starts at `offset`. An empty one, if the bytes there do not parse.
    #[inline(always)]
    pub fn record_at(&self, offset: usize) -> Record<'_> {
        self.records_from(offset).next().unwrap_or_default()
    }
}

/// An iterator over the records of a [`Block`].
#[derive(Clone, Debug)]
pub struct Records<'a> {
    rest: &'a [u8],
    block_bytes: usize,
    layout: RowLayout,
}

impl Records<'_> {
    /// Where in the block the next record starts.
    #[inline]
    pub fn offset(&self) -> usize {
        self.block_bytes - self.rest.len()
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Record<'a>> {
        let (record, rest) = Record::parse(self.layout, self.rest)?;
        self.rest = rest;
        Some(record)
    }

    fn count(self) -> usize {
        match self.layout.row_bytes() {
            Some(row_bytes) => self.rest.len() / row_bytes,
            None => self.fold(0, |rows, _| rows + 1),
        }
    }
}
