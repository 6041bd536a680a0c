//! Decodes a large footer a few row groups at a time.
//!
//! A decoded footer takes about 400 bytes for each column of each row group, which can exceed any
//! limit. A *part* is the same footer with only some of its row groups.

use std::ops::Range;

use bytes::Bytes;
use parquet_rs::errors::{ParquetError, Result};
use parquet_rs::file::FOOTER_SIZE;
use parquet_rs::file::metadata::{
    ColumnChunkMetaData, FooterTail, ParquetMetaData, ParquetMetaDataOptions,
    ParquetMetaDataReader, RowGroupMetaData,
};
use parquet_rs::file::reader::{ChunkReader, Length};

use super::input::Input;
use super::thrift::{self, Cursor, Fault};

/// The encoded row groups of one part.
const PART_BYTES: usize = 64 << 10;

/// What a node of the schema takes once it is decoded, apart from its name.
const NODE_BYTES: usize = 512;

/// A footer's fields up to its row groups.
struct Head {
    bytes: usize,
    schema_nodes: usize,
    row_groups: usize,
}

impl Head {
    fn parse(cursor: &mut Cursor<'_>) -> Result<Self, Fault> {
        let (whole_bytes, mut last_id, mut schema_nodes) = (cursor.0.len(), 0, 0);
        loop {
            let (id, kind) = cursor.field(last_id)?.ok_or(Fault::Invalid)?;
            match (id, kind) {
                (2, thrift::LIST) => schema_nodes = cursor.clone().list()?.0,
                (4, thrift::LIST) => {
                    let bytes = whole_bytes - cursor.0.len();
                    return Ok(Self { bytes, schema_nodes, row_groups: cursor.list()?.0 });
                }
                _ => {}
            }
            cursor.skip(kind)?;
            last_id = id;
        }
    }
}

/// Where the footer is in a file of `file_bytes` that ends in `end`, if that is a Parquet file with
/// a plaintext footer.
pub fn footer_range(end: &[u8], file_bytes: u64) -> Option<Range<u64>> {
    let tail = FooterTail::try_new(end.last_chunk()?).ok()?;
    let end = file_bytes.checked_sub(FOOTER_SIZE as u64).filter(|_| !tail.is_encrypted_footer())?;
    Some(end.checked_sub(tail.metadata_length() as u64)?..end)
}

/// The memory that a footer of `footer_bytes` takes once it is decoded whole. It is `None` unless
/// `start`, the footer's first bytes, reaches past the schema.
pub fn decoded_footer_bytes(start: &[u8], footer_bytes: usize) -> Option<usize> {
    let Head { schema_nodes, row_groups, .. } = Head::parse(&mut Cursor(start)).ok()?;
    let group_bytes =
        schema_nodes * size_of::<ColumnChunkMetaData>() + 2 * size_of::<RowGroupMetaData>();
    // Names and statistics are copied, each to a block of its own.
    let other_bytes = schema_nodes * NODE_BYTES + 2 * footer_bytes;
    Some(row_groups.saturating_mul(group_bytes).saturating_add(other_bytes))
}

pub(super) struct FooterParts {
    input: Input,
    pub(super) options: ParquetMetaDataOptions,
    /// What comes before and after the list of row groups.
    around: [Bytes; 2],
    /// Where each part's row groups are, and how many. It is empty if the footer is decoded whole.
    parts: Vec<(Range<u64>, usize)>,
}

impl FooterParts {
    pub(super) fn find(input: &Input, options: ParquetMetaDataOptions) -> Result<Self> {
        let mut found =
            Self { input: input.clone(), options, around: Default::default(), parts: Vec::new() };
        let end = input.get_bytes(input.len().saturating_sub(FOOTER_SIZE as u64), FOOTER_SIZE)?;
        let footer = footer_range(&end, input.len());
        let Some(rest) = footer.filter(|range| range.end - range.start > PART_BYTES as u64) else {
            return Ok(found);
        };
        let (start, mut window) = (rest.start, Window { input, rest, bytes: Bytes::new() });
        let head = window.parse(Head::parse)?;
        // Each part repeats the schema, so it should not be much smaller.
        let part_bytes = PART_BYTES.max(head.bytes) as u64;
        let mut part = (window.rest.start..window.rest.start, 0);
        for _ in 0..head.row_groups {
            if part.0.end - part.0.start >= part_bytes {
                found.parts.push(part.clone());
                part = (part.0.end..part.0.end, 0);
            }
            window.parse(|cursor| cursor.skip(thrift::STRUCT))?;
            (part.0.end, part.1) = (window.rest.start, part.1 + 1);
        }
        found.parts.push(part);
        found.around = [input.get_bytes(start, head.bytes)?, input.read(window.rest)?];
        Ok(found)
    }

    /// How many parts there are: at least one.
    pub(super) fn count(&self) -> usize {
        self.parts.len().max(1)
    }

    pub(super) fn decode(&self, part: usize) -> Result<ParquetMetaData> {
        let Some((range, row_groups)) = self.parts.get(part) else {
            let options = Some(self.options.clone());
            let reader = ParquetMetaDataReader::new().with_metadata_options(options);
            return reader.parse_and_finish(&self.input);
        };
        let ([before, after], groups) = (&self.around, self.input.read(range.clone())?);
        let footer = [&before[..], &thrift::struct_list_header(*row_groups), &groups, after];
        ParquetMetaDataReader::decode_metadata_with_options(&footer.concat(), Some(&self.options))
    }
}

/// Reads a range of a file in steps.
struct Window<'a> {
    input: &'a Input,
    rest: Range<u64>,
    /// The start of `rest`.
    bytes: Bytes,
}

impl Window<'_> {
    fn parse<T>(&mut self, parse: impl Fn(&mut Cursor<'_>) -> Result<T, Fault>) -> Result<T> {
        loop {
            let (mut cursor, rest_bytes) = (Cursor(&self.bytes), self.rest.end - self.rest.start);
            match parse(&mut cursor) {
                Ok(value) => {
                    let used_bytes = self.bytes.len() - cursor.0.len();
                    self.rest.start += used_bytes as u64;
                    self.bytes = self.bytes.slice(used_bytes..);
                    return Ok(value);
                }
                Err(Fault::Truncated) if (self.bytes.len() as u64) < rest_bytes => {
                    let bytes = PART_BYTES.max(2 * self.bytes.len()).min(rest_bytes as usize);
                    self.bytes = self.input.get_bytes(self.rest.start, bytes)?;
                }
                Err(fault) => return Err(ParquetError::from(fault)),
            }
        }
    }
}
