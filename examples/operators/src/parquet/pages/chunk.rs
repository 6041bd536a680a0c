//! The pages of one column chunk, and the memory that the decoder takes for them.
//!
//! The decoder holds the dictionary and one decompressed page, and loads the next page before it
//! drops the last. A batch of views keeps every page that it has rows of.

use std::ops::Range;

use parquet_rs::basic::{Compression, Type};
use parquet_rs::file::metadata::ColumnChunkMetaData;

use super::header::{Content, Header};
use super::rows::{RowSizes, overlapping, shared_rows};

/// The buffers of one column's decoders, whatever its pages hold.
const DECODER_BYTES: usize = 16 << 10;

/// What a column's reader and its survey take before any page is decoded, and for each page.
const READER_BYTES: usize = 4 << 10;
const PLACE_BYTES: usize = 3 * size_of::<PagePlace>();

/// Each column has a Zstandard context of its own.
const ZSTD_BYTES: usize = 96 << 10;

pub(super) const VIEW_BYTES: usize = 16;

/// How the decoder gives a column's strings or binaries, if it has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strings {
    /// As views of the pages.
    Views,
    /// Copied into each batch.
    Copies,
}

#[derive(Clone, Debug)]
pub(super) struct PagePlace {
    pub(super) offset: u64,
    pub(super) header: Header,
    /// The rows that it has any value of. A list can go on from one page to the next.
    pub(super) rows: Range<usize>,
}

impl PagePlace {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.header.stored_bytes as u64
    }
}

/// What a [`Survey`](super::Survey) has found.
#[derive(Clone, Debug)]
pub struct ChunkPages {
    pub(super) column: ColumnChunkMetaData,
    /// `None` for values of a fixed width.
    pub(super) strings: Option<Strings>,
    pub(super) dictionary: Option<PagePlace>,
    pub(super) pages: Vec<PagePlace>,
    /// What rows decode to, apart from the bytes of strings that their own page holds.
    pub(super) sizes: RowSizes,
    /// The pages are in memory and not compressed, so the decoder reads them where they are.
    pub(super) is_in_place: bool,
}

impl ChunkPages {
    pub(super) fn new(column: &ColumnChunkMetaData, strings: Strings) -> Self {
        Self {
            column: column.clone(),
            strings: (column.column_type() == Type::BYTE_ARRAY).then_some(strings),
            dictionary: None,
            pages: Vec::new(),
            sizes: RowSizes::default(),
            is_in_place: false,
        }
    }

    /// How many rows the surveyed pages have.
    pub fn rows(&self) -> usize {
        self.sizes.rows()
    }

    /// The rows of the pages that start in this range of the file.
    pub fn rows_in(&self, stored: &Range<u64>) -> Range<usize> {
        let before = |offset| self.pages.partition_point(|page| page.offset < offset);
        let pages = &self.pages[before(stored.start)..before(stored.end.max(stored.start))];
        pages
            .first()
            .zip(pages.last())
            .map_or(0..0, |(first, last)| first.rows.start..last.rows.end)
    }

    pub(super) fn pages_of(&self, rows: &Range<usize>) -> &[PagePlace] {
        &self.pages[overlapping(&self.pages, |page| &page.rows, rows)]
    }

    /// The dictionary, if `pages` refer to it. Writers stop using one that grows too large.
    pub(super) fn dictionary_of(&self, pages: &[PagePlace]) -> Option<&PagePlace> {
        let is_used = |_: &_| pages.iter().any(|page| page.header.content == Content::Keys);
        self.dictionary.as_ref().filter(is_used)
    }

    pub(super) fn stored_bytes(&self, rows: &Range<usize>) -> usize {
        let ranges = self.excerpt_ranges(rows.clone());
        ranges.iter().map(|range| (range.end - range.start) as usize).sum()
    }

    /// The pages of `rows` that hold the bytes of their strings.
    fn string_pages(&self, rows: &Range<usize>) -> impl Iterator<Item = &PagePlace> {
        let pages = if self.strings.is_some() { self.pages_of(rows) } else { &[] };
        pages.iter().filter(|page| page.header.content != Content::Keys)
    }

    /// Within a page, it takes strings to be equally long. What is reserved does not rely on that.
    pub(super) fn batch_bytes(&self, rows: &Range<usize>) -> usize {
        let share = |page: &PagePlace| {
            page.header.bytes * shared_rows(&page.rows, rows) / page.rows.len().max(1)
        };
        self.sizes.most_bytes(rows).saturating_add(self.string_pages(rows).map(share).sum())
    }

    /// What a new decoder takes before its first data page.
    fn start_bytes(&self) -> usize {
        let is_zstd = matches!(self.column.compression(), Compression::ZSTD(_));
        let dictionary_bytes = self.dictionary.as_ref().map_or(0, |page| {
            let Header { bytes, levels, .. } = page.header;
            // Each string has a length of four bytes in the page.
            let entries = self.strings.map_or(0, |_| levels.min(bytes / 4));
            bytes + VIEW_BYTES * entries
        });
        DECODER_BYTES + if is_zstd { ZSTD_BYTES } else { 0 } + dictionary_bytes
    }

    /// The dictionary's page while it is being decoded.
    fn start_transient_bytes(&self) -> usize {
        let header = self.dictionary.as_ref().map(|page| page.header);
        header.map_or(0, |header| header.stored_bytes.max(header.bytes))
    }

    /// What decoding `rows` adds and keeps, and what it takes besides while it loads a page.
    pub(super) fn bytes_to_decode(&self, rows: &Range<usize>, is_new: bool) -> (usize, usize) {
        // The decoder finds the end of a list by loading what follows it.
        let ahead = usize::from(self.column.column_descr().max_rep_level() > 0);
        let has_begun = |row| self.pages.partition_point(|page| page.rows.start < row + ahead);
        let end = has_begun(rows.end.min(self.rows()));
        let start = match is_new {
            true => overlapping(&self.pages, |page| &page.rows, rows).start,
            false => has_begun(rows.start),
        };
        let loaded = &self.pages[if self.is_in_place { end } else { start.min(end) }..end];
        let held = self.pages[..start].last().filter(|_| !is_new && !loaded.is_empty());

        let stored_bytes = loaded.iter().map(|page| page.header.stored_bytes).max().unwrap_or(0);
        let [largest, second] = two_largest(held.into_iter().chain(loaded));
        let (page_bytes, mut transient_bytes) = match self.strings {
            Some(Strings::Views) => {
                (loaded.iter().map(|page| page.header.bytes).sum(), stored_bytes)
            }
            _ => (largest - held.map_or(0, |page| page.header.bytes), stored_bytes + second),
        };
        // A buffer can grow to twice its contents, or be converted to another type.
        let mut kept_bytes =
            self.sizes.most_bytes(rows).saturating_mul(2).saturating_add(page_bytes);
        if self.strings == Some(Strings::Copies) {
            let copied_bytes = self.string_pages(rows).map(|page| page.header.bytes).sum();
            kept_bytes = kept_bytes.saturating_add(copied_bytes);
        }
        if is_new {
            kept_bytes = kept_bytes.saturating_add(self.start_bytes());
            transient_bytes = transient_bytes.max(self.start_transient_bytes());
        }
        (kept_bytes, transient_bytes)
    }

    /// The same two figures for the worst place in the chunk, with what the decoder holds already
    /// and without a batch of ordinary size. They follow from the headers alone.
    pub(in crate::parquet) fn decoder_bytes(&self) -> (usize, usize) {
        let [largest, second] = two_largest(self.pages.iter());
        let stored_bytes =
            self.pages.iter().map(|page| page.header.stored_bytes).max().unwrap_or(0);
        let (page_bytes, transient_bytes) = match self.strings {
            None => (largest, stored_bytes + second),
            Some(Strings::Views) => (largest + second, stored_bytes),
            Some(Strings::Copies) => (2 * largest + second, stored_bytes + second),
        };
        let own_bytes = READER_BYTES + self.pages.len() * PLACE_BYTES + self.start_bytes();
        (own_bytes + page_bytes, transient_bytes.max(self.start_transient_bytes()))
    }
}

/// The decompressed sizes of the two largest pages.
fn two_largest<'a>(pages: impl Iterator<Item = &'a PagePlace>) -> [usize; 2] {
    pages.map(|page| page.header.bytes).fold([0, 0], |[largest, second], bytes| {
        [largest.max(bytes), second.max(largest.min(bytes))]
    })
}
