//! A column chunk with only the pages of some rows, for a decoder that takes its chunks whole.
//!
//! Rows keep their numbers. Those before the first page are declared by a page without a body, which
//! the decoder skips by its header. That needs no offset index, and works where a list goes on from
//! one page to the next: the decoder takes the list's end for a row, and skips it too.

use std::io::Write;
use std::ops::Range;

use bytes::Bytes;
use parquet_rs::basic::{Compression, Encoding};
use parquet_rs::column::page::{CompressedPage, Page, PageWriter};
use parquet_rs::errors::Result;
use parquet_rs::file::writer::{SerializedPageWriter, TrackedWrite};

use super::chunk::{ChunkPages, PagePlace};
use super::survey::read_pages;
use super::trim::trimmed;

/// The longest header that is written here.
const HEADER_BYTES: usize = 64;

/// To trim a larger page would take more memory than it saves.
const LARGEST_TRIMMED_BYTES: usize = 4 << 20;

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

    /// The pages of `rows`, if it pays to drop their other rows.
    pub(super) fn trimmable_pages(&self, rows: &Range<usize>) -> Option<&[PagePlace]> {
        let pages = self.pages_of(rows);
        let is_trimmable = self.column.column_descr().max_rep_level() == 0
            && pages.iter().map(|page| page.header.bytes).sum::<usize>() <= LARGEST_TRIMMED_BYTES
            && pages.iter().map(|page| page.rows.len()).sum::<usize>() >= 2 * rows.len();
        is_trimmable.then_some(pages)
    }

    /// The most that the excerpt takes, and whether its pages are decompressed. They are to be trimmed,
    /// or if they compress so little that the decoder would otherwise hold more, with its own copy.
    fn excerpt_layout(&self, rows: &Range<usize>) -> (usize, bool) {
        let (pages, stored_bytes) = (self.pages_of(rows), self.stored_bytes(rows));
        let sizes = pages.iter().chain(self.dictionary_of(pages));
        let sizes = sizes.map(|page| page.header.bytes + HEADER_BYTES);
        let (bytes, largest_bytes) = (sizes.clone().sum::<usize>(), sizes.max().unwrap_or(0));
        if self.trimmable_pages(rows).is_some() {
            // A row's level and key are written again, in six bytes at most.
            return (HEADER_BYTES + bytes + 6 * rows.len(), true);
        }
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
        let (mut places, (bytes, decompresses)) =
            (self.pages_of(&rows).to_vec(), self.excerpt_layout(&rows));
        let (data, dictionary) =
            (contents.pop().unwrap_or_default(), contents.pop().unwrap_or_default());
        let skipped = |places: &[PagePlace]| places.first().map_or(0, |page| page.rows.start);
        let out = if decompresses {
            let read = |stored| read_pages(&self.column, stored)?.collect::<Result<Vec<_>>>();
            let (dictionary, mut pages) = (read(dictionary)?, read(data)?);
            if self.trimmable_pages(&rows).is_some() && pages.len() == places.len() {
                pages
                    .iter_mut()
                    .zip(&mut places)
                    .for_each(|(page, place)| self.trim(page, place, &rows));
            }
            let pages = dictionary.into_iter().chain(placeholder(skipped(&places))?).chain(pages);
            let pages: Vec<_> = pages.collect();
            let bytes = pages.iter().map(|page| page.buffer().len() + HEADER_BYTES).sum();
            let mut out = TrackedWrite::new(Vec::with_capacity(bytes));
            pages.into_iter().try_for_each(|page| write(&mut out, page))?;
            out
        } else {
            let mut out = TrackedWrite::new(Vec::with_capacity(bytes));
            out.write_all(&dictionary)?;
            placeholder(skipped(&places))?.map_or(Ok(()), |page| write(&mut out, page))?;
            out.write_all(&data)?;
            out
        };

        let compression =
            if decompresses { Compression::UNCOMPRESSED } else { self.column.compression() };
        let pages = Self {
            column: self.column.clone().into_builder().set_compression(compression).build()?,
            strings: self.strings,
            dictionary: self.dictionary_of(&places).cloned(),
            pages: places,
            sizes: self.sizes.clone(),
            is_in_place: compression == Compression::UNCOMPRESSED,
        };
        Ok(Excerpt { bytes: out.into_inner()?.into(), compression, pages })
    }

    fn trim(&self, page: &mut Page, place: &mut PagePlace, rows: &Range<usize>) {
        let kept = place.rows.start.max(rows.start)..place.rows.end.min(rows.end);
        let within = kept.start - place.rows.start..kept.end - place.rows.start;
        if let Some(shorter) = trimmed(page, self.column.column_descr(), within) {
            (place.rows, place.header.bytes) = (kept, shorter.buffer().len());
            *page = shorter;
        }
    }
}

/// The page that stands for the first `rows`, if there are any.
fn placeholder(rows: usize) -> Result<Option<Page>> {
    let rows = i32::try_from(rows)? as u32;
    Ok((rows > 0).then_some(Page::DataPageV2 {
        buf: Bytes::new(),
        num_values: rows,
        encoding: Encoding::PLAIN,
        num_nulls: rows,
        num_rows: rows,
        def_levels_byte_len: 0,
        rep_levels_byte_len: 0,
        is_compressed: false,
        statistics: None,
    }))
}

fn write(out: &mut TrackedWrite<Vec<u8>>, page: Page) -> Result<()> {
    let bytes = page.buffer().len();
    SerializedPageWriter::new(out).write_page(CompressedPage::new(page, bytes)).map(drop)
}
