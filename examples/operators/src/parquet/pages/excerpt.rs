//! A column chunk with only the pages of some rows, for a decoder that takes its chunks whole.
//!
//! Rows keep their numbers. Those before the first page are declared by a page without a body, which
//! the decoder skips by its header. That needs no offset index, and works where a list goes on from
//! one page to the next: the decoder takes the list's end for a row, and skips it too.

use std::io::Write;
use std::ops::Range;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::errors::Result;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::chunk::{ChunkPages, PagePlace};
use super::survey::read_pages;

/// The longest header that is written here.
const HEADER_BYTES: usize = 64;

/// A column chunk that can be decoded only with a selection of the rows that it was made for.
#[derive(Debug)]
pub struct Excerpt {
    /// The chunk.
    pub bytes: Bytes,
    /// How its pages are compressed.
    pub compression: Compression,
    /// Its pages, for what to reserve.
    pub pages: ChunkPages,
}

impl ChunkPages {
    /// The bytes of the file that [`excerpt`](Self::excerpt) needs for `rows`.
    pub fn excerpt_ranges(&self, rows: Range<usize>) -> Vec<Range<u64>> {
        let pages = self.pages_of(&rows);
        let dictionary = self.dictionary_of(pages).map(|page| page.offset..page.end());
        let data = pages.first().zip(pages.last()).map(|(first, last)| first.offset..last.end());
        dictionary.into_iter().chain(data).collect()
    }

    /// The size of the excerpt, and whether its pages are decompressed. They are if they compress so
    /// little that the decoder would otherwise hold more, with its own copy of a page.
    fn excerpt_layout(&self, rows: &Range<usize>) -> (usize, bool) {
        let (pages, stored_bytes) = (self.pages_of(rows), self.stored_bytes(rows));
        let sizes = pages.iter().chain(self.dictionary_of(pages));
        let sizes = sizes.map(|page| page.header.bytes + HEADER_BYTES);
        let (bytes, largest_bytes) = (sizes.clone().sum::<usize>(), sizes.max().unwrap_or(0));
        let decompresses = self.column.compression() != Compression::UNCOMPRESSED
            && bytes <= stored_bytes + largest_bytes.min(stored_bytes);
        (HEADER_BYTES + if decompresses { bytes } else { stored_bytes }, decompresses)
    }

    /// What to reserve for [`excerpt`](Self::excerpt).
    pub fn bytes_to_excerpt(&self, rows: Range<usize>) -> usize {
        let (bytes, decompresses) = self.excerpt_layout(&rows);
        if decompresses { 2 * bytes } else { bytes }
    }

    /// Makes the excerpt for `rows` from the `contents` of its
    /// [`excerpt_ranges`](Self::excerpt_ranges).
    pub fn excerpt(&self, rows: Range<usize>, mut contents: Vec<Bytes>) -> Result<Excerpt> {
        let (pages, (bytes, decompresses)) = (self.pages_of(&rows), self.excerpt_layout(&rows));
        let mut out = TrackedWrite::new(Vec::with_capacity(bytes));
        let copy = |out: &mut TrackedWrite<Vec<u8>>, stored: Bytes| match decompresses {
            true => read_pages(&self.column, stored)?.try_for_each(|page| write(out, page?)),
            false => Ok(out.write_all(&stored)?),
        };
        let (data, dictionary) = (contents.pop(), contents.pop());
        dictionary.map_or(Ok(()), |stored| copy(&mut out, stored))?;
        if let Some(PagePlace { rows: Range { start: skipped @ 1.., .. }, .. }) = pages.first() {
            write(&mut out, placeholder(i32::try_from(*skipped)? as u32))?;
        }
        data.map_or(Ok(()), |stored| copy(&mut out, stored))?;

        let compression =
            if decompresses { Compression::UNCOMPRESSED } else { self.column.compression() };
        let pages = Self {
            column: self.column.clone().into_builder().set_compression(compression).build()?,
            strings: self.strings,
            dictionary: self.dictionary_of(pages).cloned(),
            pages: pages.to_vec(),
            sizes: self.sizes.clone(),
            is_in_place: compression == Compression::UNCOMPRESSED,
        };
        Ok(Excerpt { bytes: out.into_inner()?.into(), compression, pages })
    }
}

fn placeholder(rows: u32) -> Page {
    Page::DataPageV2 {
        buf: Bytes::new(),
        num_values: rows,
        encoding: Encoding::PLAIN,
        num_nulls: rows,
        num_rows: rows,
        def_levels_byte_len: 0,
        rep_levels_byte_len: 0,
        is_compressed: false,
        statistics: None,
    }
}

fn write(out: &mut TrackedWrite<Vec<u8>>, page: Page) -> Result<()> {
    let bytes = page.buffer().len();
    SerializedPageWriter::new(out).write_page(CompressedPage::new(page, bytes)).map(drop)
}
