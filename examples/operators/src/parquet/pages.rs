//! What a column chunk's page headers tell: the memory to decode it, and whether it is encrypted.
//!
//! The decoder holds a column's dictionary and one page at a time. The footer does not say how
//! large pages are, and writers differ a hundredfold, so the first page headers are read.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parquet::basic::Type;
use parquet::file::metadata::ColumnChunkMetaData;

use crate::rows::read_varint;

/// The usual size of a page. The first data page can be smaller, if it is dictionary-encoded.
const USUAL_PAGE_BYTES: usize = 1 << 20;

/// The buffers of one column's decoders, whatever its pages hold.
const DECODER_BYTES: usize = 16 << 10;

/// The bytes that decoding `column` holds throughout, and the extra bytes while it loads a page.
pub(super) fn decoding_bytes(file: &File, column: &ColumnChunkMetaData) -> (usize, usize) {
    let whole_bytes = column.uncompressed_size().max(0) as usize;
    let page_at = |offset: i64| page_size(file, offset).unwrap_or_default();
    let (dictionary_bytes, entries) = column.dictionary_page_offset().map_or((0, 0), page_at);
    let dictionary_bytes = dictionary_bytes.min(whole_bytes);
    // A string's entry is decoded to a view, which can be several times its size.
    let view_bytes = if column.column_type() == Type::BYTE_ARRAY {
        16 * entries.min(dictionary_bytes / 4)
    } else {
        0
    };
    let page_bytes = page_at(column.data_page_offset())
        .0
        .max(USUAL_PAGE_BYTES)
        .min(whole_bytes - dictionary_bytes);
    let compressed_bytes =
        page_bytes.max(dictionary_bytes).min(column.compressed_size().max(0) as usize);
    // The dictionary is kept both as read and decoded. A batch can still refer to the last page.
    (
        DECODER_BYTES + dictionary_bytes + dictionary_bytes.max(view_bytes) + page_bytes,
        page_bytes.min(whole_bytes - dictionary_bytes - page_bytes) + compressed_bytes,
    )
}

/// The uncompressed size of the page at `offset`, and its number of values.
///
/// Its header is a Thrift struct of 32-bit fields, each a tag and a zigzag varint: the page's type,
/// this size, and one or two more. Then comes a struct that starts with the number.
fn page_size(file: &File, offset: i64) -> Option<(usize, usize)> {
    fn next_field(rest: &mut &[u8]) -> Option<usize> {
        const NEXT_FIELD_IS_I32: u8 = 0x15;
        *rest = rest.strip_prefix(&[NEXT_FIELD_IS_I32])?;
        Some(read_varint(rest) as u32 as usize / 2)
    }
    let mut header = [0; 32];
    file.read_exact_at(&mut header, offset.try_into().ok()?).ok()?;
    let mut rest = &header[..];
    let bytes = std::iter::from_fn(|| next_field(&mut rest)).collect::<Vec<_>>().get(1).copied()?;
    Some((bytes, next_field(&mut rest.get(1..)?).unwrap_or(0)))
}

/// A plaintext footer marks an encrypted column only in fields that the Parquet library skips. But
/// an encrypted chunk is a chain of modules, each a length and that many bytes, that ends exactly
/// where the chunk does.
pub(super) fn is_encrypted(file: &File, column: &ColumnChunkMetaData) -> bool {
    const NONCE_BYTES: u64 = 12;
    let (start, bytes) = column.byte_range();
    let (mut offset, end) = (start, start.saturating_add(bytes));
    while offset < end {
        let mut length = [0; 4];
        match file.read_exact_at(&mut length, offset).map(|()| u32::from_le_bytes(length).into()) {
            Ok(module_bytes @ NONCE_BYTES..) => offset += 4 + module_bytes,
            _ => return false,
        }
    }
    bytes > 0 && offset == end
}
