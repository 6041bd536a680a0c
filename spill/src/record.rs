//! Key-value records in a [`Block`]: the one layout that rows have in memory and on disk.
//!
//! A record is the key's length, the value's length, the key and the value. The lengths are
//! [varints](varint), so a short record has a header of two bytes. No record spans two blocks.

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
    fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (key_bytes, value_bytes, body) = match *bytes {
            [key, value, ref body @ ..] if (key | value) < 0x80 => (key.into(), value.into(), body),
            _ => parse_long_header(bytes)?,
        };
        let (key, rest) = body.split_at_checked(key_bytes)?;
        let (value, rest) = rest.split_at_checked(value_bytes)?;
        Some((Self { key, value }, rest))
    }
}

#[inline(never)]
fn parse_long_header(mut bytes: &[u8]) -> Option<(usize, usize, &[u8])> {
    let mut length = || usize::try_from(varint::read(&mut bytes)?).ok();
    Some((length()?, length()?, bytes))
}

impl Block {
    /// Appends a record, or returns `false` and changes nothing if it does not fit.
    #[inline(always)]
    #[must_use = "nothing was appended if this is false"]
    pub fn push_record(&mut self, record: Record<'_>) -> bool {
        let Record { key, value } = record;
        if (key.len() | value.len()) < 0x80 {
            return self.append([&[key.len() as u8, value.len() as u8], key, value]);
        }
        self.push_long_record(record)
    }

    #[inline(never)]
    fn push_long_record(&mut self, Record { key, value }: Record<'_>) -> bool {
        let (mut header, mut end) = ([0; LONGEST_HEADER_BYTES], 0);
        for length in [key.len(), value.len()] {
            end += varint::write(length as u128, &mut header[end..]);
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
        Records { rest: self.get(offset..).unwrap_or_default(), block_bytes: self.len() }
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
        let (record, rest) = Record::parse(self.rest)?;
        self.rest = rest;
        Some(record)
    }
}
