//! Goes through the pages of a column chunk. It does no I/O: it asks for bytes, and is given them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet_rs::basic::{ConvertedType, Type};
use parquet_rs::column::page::Page;
use parquet_rs::errors::Result;
use parquet_rs::file::metadata::ColumnChunkMetaData;
use parquet_rs::file::serialized_reader::SerializedPageReader;
use parquet_rs::schema::types::ColumnDescriptor;

use super::chunk::{ChunkPages, PagePlace, Strings, VIEW_BYTES};
use super::encodings::{Sections, entry_lengths, keys, prefix_lengths};
use super::header::{Content, Header};
use crate::parquet::thrift::Fault;

/// A header is longer only if it has statistics of long strings.
const USUAL_HEADER_BYTES: usize = 256;

/// If no entry of a dictionary is longer, each value counts as the longest and keys are not read.
const SHORT_ENTRY_BYTES: usize = 256;

/// Bytes of the file that a [`Survey`] needs next.
#[derive(Clone, Debug)]
pub struct Request {
    /// Where they are.
    pub range: Range<u64>,
    /// What [`Survey::push`] allocates for them.
    pub working_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Looks for a header in this many bytes.
    Header(usize),
    Body(Header),
}

/// Finds a column chunk's [`ChunkPages`]. Serve each [`request`](Self::request) with
/// [`push`](Self::push) until there is none.
#[derive(Debug)]
pub struct Survey {
    chunk: ChunkPages,
    rest: VecDeque<Range<u64>>,
    step: Step,
    reads_bodies: bool,
    /// The length of each entry of a dictionary whose strings are copied.
    entries: Vec<u32>,
    longest_entry_bytes: usize,
    /// The size so far of the last row, which may go on in the next page.
    open_row_bytes: Option<usize>,
}

impl Survey {
    /// Surveys the pages in `ranges`, which are in order and hold whole pages. Rows are numbered as
    /// if the chunk had no other pages.
    pub fn new(column: &ColumnChunkMetaData, strings: Strings, ranges: &[Range<u64>]) -> Self {
        Self {
            chunk: ChunkPages::new(column, strings),
            rest: ranges.iter().filter(|range| !range.is_empty()).cloned().collect(),
            step: Step::Header(USUAL_HEADER_BYTES),
            reads_bodies: true,
            entries: Vec::new(),
            longest_entry_bytes: 0,
            open_row_bytes: None,
        }
    }

    /// Surveys all of a chunk.
    pub fn of_whole(column: &ColumnChunkMetaData, strings: Strings) -> Self {
        let (start, bytes) = column.byte_range();
        Self::new(column, strings, std::slice::from_ref(&(start..start + bytes)))
    }

    /// Reads no page's body. That gives the sizes of pages, but not of rows.
    pub(in crate::parquet) fn headers_only(self) -> Self {
        Self { reads_bodies: false, ..self }
    }

    /// What it needs next, or `None` if it is done.
    pub fn request(&self) -> Option<Request> {
        let rest = self.rest.front()?;
        let (bytes, working_bytes) = match self.step {
            Step::Header(bytes) => (bytes, 0),
            // The lengths of its entries take at most as much as a dictionary.
            Step::Body(header) if header.content == Content::Dictionary => {
                (header.stored_bytes, 2 * header.bytes)
            }
            Step::Body(header) => (header.stored_bytes, header.bytes),
        };
        Some(Request { range: rest.start..rest.end.min(rest.start + bytes as u64), working_bytes })
    }

    /// Takes the bytes of the last request. An error means that the chunk is damaged or encrypted.
    pub fn push(&mut self, bytes: Bytes) -> Result<()> {
        let Some(rest) = self.rest.front().cloned() else { return Ok(()) };
        let rest_bytes = (rest.end - rest.start) as usize;
        let (header, body) = match self.step {
            Step::Body(header) => (header, read_pages(&self.chunk.column, bytes)?.next()),
            Step::Header(tried_bytes) => match Header::parse(&bytes) {
                Err(Fault::Truncated) if tried_bytes < rest_bytes => {
                    self.step = Step::Header(4 * tried_bytes);
                    return Ok(());
                }
                Err(fault) => return Err(fault.into()),
                Ok(header) if header.stored_bytes > rest_bytes => return Err(Fault::Invalid.into()),
                Ok(header) if self.needs_body(header.content) => {
                    self.step = Step::Body(header);
                    return Ok(());
                }
                Ok(header) => (header, None),
            },
        };
        self.add(rest.start, header, body.transpose()?)?;
        self.step = Step::Header(USUAL_HEADER_BYTES);
        self.rest[0].start += header.stored_bytes as u64;
        self.rest.pop_front_if(|rest| rest.is_empty());
        Ok(())
    }

    /// What it has found.
    pub fn finish(mut self) -> ChunkPages {
        self.end_row();
        self.chunk
    }

    fn needs_body(&self, content: Content) -> bool {
        let is_list = self.chunk.column.column_descr().max_rep_level() > 0;
        self.reads_bodies
            && match content {
                Content::Dictionary => self.chunk.strings == Some(Strings::Copies),
                Content::Index => false,
                _ => is_list || self.expands_unevenly(content),
            }
    }

    /// Whether the strings of a page can be far longer than it, by amounts that only it tells.
    fn expands_unevenly(&self, content: Content) -> bool {
        match content {
            Content::Keys => self.longest_entry_bytes > SHORT_ENTRY_BYTES,
            Content::Suffixes => self.chunk.strings.is_some(),
            _ => false,
        }
    }

    fn add(&mut self, offset: u64, header: Header, body: Option<Page>) -> Result<(), Fault> {
        let mut level_bytes = level_bytes(self.chunk.column.column_descr());
        if header.content == Content::Keys && !self.expands_unevenly(header.content) {
            level_bytes += self.longest_entry_bytes;
        }
        let mut start = self.begun_rows();
        match (header.content, body) {
            (Content::Index, _) => return Ok(()),
            (Content::Dictionary, body) => {
                self.entries =
                    body.map_or_else(Vec::new, |page| entry_lengths(page.buffer()).collect());
                self.longest_entry_bytes =
                    self.entries.iter().max().map_or(0, |&most| most as usize);
                self.chunk.dictionary = Some(PagePlace { offset, header, rows: 0..0 });
                return Ok(());
            }
            (_, None) => {
                self.end_row();
                self.chunk.sizes.push(header.levels, level_bytes);
            }
            (_, Some(page)) => start -= usize::from(self.add_rows(&page, header, level_bytes)?),
        }
        self.chunk.pages.push(PagePlace { offset, header, rows: start..self.begun_rows() });
        Ok(())
    }

    /// Returns whether the page starts in the middle of a row.
    fn add_rows(&mut self, page: &Page, header: Header, level_bytes: usize) -> Result<bool, Fault> {
        let (column, entries) =
            (self.chunk.column.column_descr_ptr(), std::mem::take(&mut self.entries));
        let Sections { repetitions, definitions, values } = Sections::of(page, &column)?;
        let lengths: Option<Box<dyn Iterator<Item = usize>>> = match header.content {
            content if !self.expands_unevenly(content) || values.is_empty() => None,
            Content::Suffixes => Some(Box::new(prefix_lengths(values)?)),
            _ => Some(Box::new(
                keys(values).map(|key| entries.get(key).map_or(0, |&it| it as usize)),
            )),
        };
        let mut added_bytes = lengths.map(|mut lengths| {
            let is_value =
                definitions.expanded().map(|level| level == column.max_def_level() as usize);
            is_value.map(move |is_value| if is_value { lengths.next().unwrap_or(0) } else { 0 })
        });

        let (mut levels, mut continues) = (header.levels, None);
        for (repetition, count) in repetitions.filter(|&(_, count)| count > 0) {
            let count = count.min(levels);
            if count == 0 {
                break;
            }
            levels -= count;
            continues.get_or_insert(repetition > 0 && self.open_row_bytes.is_some());
            match (repetition, &mut added_bytes) {
                (0, None) => {
                    self.end_row();
                    self.chunk.sizes.push(count - 1, level_bytes);
                    self.open_row_bytes = Some(level_bytes);
                }
                (0, Some(added_bytes)) => {
                    for bytes in added_bytes.take(count) {
                        self.end_row();
                        self.open_row_bytes = Some(level_bytes + bytes);
                    }
                }
                (_, added_bytes) => {
                    let bytes = added_bytes.as_mut().map_or(0, |bytes| bytes.take(count).sum());
                    let row_bytes = self.open_row_bytes.get_or_insert(0);
                    *row_bytes = row_bytes.saturating_add(count * level_bytes + bytes);
                }
            }
        }
        drop(added_bytes);
        self.entries = entries;
        if levels == 0 { Ok(continues == Some(true)) } else { Err(Fault::Truncated) }
    }

    fn begun_rows(&self) -> usize {
        self.chunk.rows() + usize::from(self.open_row_bytes.is_some())
    }

    fn end_row(&mut self) {
        if let Some(bytes) = self.open_row_bytes.take() {
            self.chunk.sizes.push(1, bytes);
        }
    }
}

/// What a value or a NULL takes in a batch, apart from the bytes of a string.
fn level_bytes(column: &ColumnDescriptor) -> usize {
    let stored_bytes = match column.physical_type() {
        Type::BOOLEAN => 1,
        Type::INT32 | Type::FLOAT => 4,
        Type::INT64 | Type::DOUBLE => 8,
        Type::INT96 => 12,
        Type::BYTE_ARRAY => VIEW_BYTES,
        Type::FIXED_LEN_BYTE_ARRAY => column.type_length().max(0) as usize,
    };
    let value_bytes = match column.converted_type() {
        ConvertedType::DECIMAL if column.type_precision() > 38 => stored_bytes.max(32),
        ConvertedType::DECIMAL => stored_bytes.max(16),
        _ => stored_bytes,
    };
    // In a list, a value has two levels of two bytes, and may start a list at each depth.
    value_bytes + 8 * column.max_rep_level() as usize
}

/// Decompresses the pages of `column` that `bytes` hold.
pub(super) fn read_pages(
    column: &ColumnChunkMetaData,
    bytes: Bytes,
) -> Result<SerializedPageReader<Bytes>> {
    let alone = ColumnChunkMetaData::builder(column.column_descr_ptr())
        .set_compression_codec(column.compression_codec())
        .set_total_compressed_size(bytes.len() as i64);
    SerializedPageReader::new(Arc::new(bytes), &alone.build()?, 0, None)
}
