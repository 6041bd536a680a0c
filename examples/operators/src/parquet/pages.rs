//! How much memory it takes to decode one column chunk.
//!
//! The decoder holds a column's dictionary and one page at a time. The footer does not say how
//! large pages are, and writers differ a hundredfold, so the first page headers are read.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parquet::file::metadata::ColumnChunkMetaData;

use crate::rows::read_varint;

/// The usual size of a page. The first data page can be smaller, if it is dictionary-encoded.
const USUAL_PAGE_BYTES: usize = 1 << 20;

/// What one column holds throughout, and what it takes besides while it turns a page.
pub(super) fn decoding_bytes(file: &File, column: &ColumnChunkMetaData) -> (usize, usize) {
    let whole_bytes = column.uncompressed_size().max(0) as usize;
    let size_at = |offset: i64| page_bytes(file, offset).unwrap_or(0).min(whole_bytes);
    let dictionary_bytes = column.dictionary_page_offset().map_or(0, size_at);
    let page_bytes = size_at(column.data_page_offset())
        .max(USUAL_PAGE_BYTES)
        .min(whole_bytes - dictionary_bytes);
    let compressed_bytes =
        page_bytes.max(dictionary_bytes).min(column.compressed_size().max(0) as usize);
    // The dictionary is kept both as read and decoded. A batch can still refer to the last page.
    (
        2 * dictionary_bytes + page_bytes,
        page_bytes.min(whole_bytes - dictionary_bytes - page_bytes) + compressed_bytes,
    )
}

/// The uncompressed size of the page at `offset`. Its header is a Thrift struct that starts with
/// two 32-bit fields, the page's type and this size, each a tag and a zigzag varint.
fn page_bytes(file: &File, offset: i64) -> Option<usize> {
    const NEXT_FIELD_IS_I32: u8 = 0x15;
    let mut header = [0; 8];
    file.read_exact_at(&mut header, offset.try_into().ok()?).ok()?;
    let [NEXT_FIELD_IS_I32, _, NEXT_FIELD_IS_I32, size @ ..] = header else { return None };
    Some(read_varint(&mut &size[..]) as usize / 2)
}
