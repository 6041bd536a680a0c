//! LZ4 in place, a chunk at a time, through buffers on the stack.
//!
//! A compressed block is its chunks, and then the length of each in two bytes. A chunk that has its raw
//! length is stored as it is. Rows of fixed width are transposed first, so that the bytes at one offset
//! lie together: the high bytes of narrow values, and the shared prefixes of sorted keys, become runs.

use std::ops::Range;

use lz4_flex::block::{compress_into, decompress_into, get_maximum_output_size};

use super::MAX_COMPRESSIBLE_BYTES;
use crate::storage::{Block, PAGE_BYTES};

const MAX_CHUNK_BYTES: usize = 32 << 10;
/// A chunk is a whole number of rows, and a row of fixed width has under 512 bytes.
const MAX_CHUNKS: usize = MAX_COMPRESSIBLE_BYTES.div_ceil(MAX_CHUNK_BYTES - 512);

/// The width to transpose by, and where the chunks of `raw_bytes` lie before compression.
fn chunks(
    block: &Block,
    raw_bytes: usize,
) -> (usize, impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator + use<>) {
    let width = block.layout().row_bytes().unwrap_or(1);
    let step = MAX_CHUNK_BYTES - MAX_CHUNK_BYTES % width;
    (width, (0..raw_bytes).step_by(step).map(move |start| start..raw_bytes.min(start + step)))
}

/// Replaces the contents with their compressed form, if that saves a page.
pub(super) fn compress(block: &mut Block) {
    let (mut columns, mut packed) =
        ([0; MAX_CHUNK_BYTES], [0; get_maximum_output_size(MAX_CHUNK_BYTES)]);
    let (mut lengths, mut end) = ([[0; 2]; MAX_CHUNKS], 0);
    let (width, chunks) = chunks(block, block.len());
    let lengths = &mut lengths[..chunks.len()];
    // The first chunk to change pays for the whole block, so nothing ever has to be undone.
    let first_saving_bytes = PAGE_BYTES + size_of_val(lengths);
    for (chunk, length) in chunks.zip(&mut *lengths) {
        let mut input = &block[chunk.clone()];
        if width > 1 {
            transpose(input, &mut columns[..input.len()], input.len() / width, width);
            input = &columns[..input.len()];
        }
        let saving_bytes = if end == chunk.start { first_saving_bytes } else { 1 };
        let packed_bytes = compress_into(input, &mut packed).ok();
        let bytes = match packed_bytes.filter(|bytes| bytes + saving_bytes <= chunk.len()) {
            Some(bytes) => {
                block[end..end + bytes].copy_from_slice(&packed[..bytes]);
                bytes
            }
            None => {
                block.copy_within(chunk.clone(), end);
                chunk.len()
            }
        };
        (*length, end) = ((bytes as u16).to_le_bytes(), end + bytes);
    }
    if end < block.len() {
        block.truncate(end + size_of_val(lengths));
        block[end..].copy_from_slice(lengths.as_flattened());
    }
}

/// Undoes [`compress`], or gives `None` if that does not make exactly `raw_bytes`.
pub(super) fn decompress(block: &mut Block, raw_bytes: usize) -> Option<()> {
    let (mut unpacked, mut lengths) = ([0; MAX_CHUNK_BYTES], [[0; 2]; MAX_CHUNKS]);
    let (width, chunks) = chunks(block, raw_bytes);
    let lengths = lengths.get_mut(..chunks.len())?;
    let mut end = block.len().checked_sub(size_of_val(lengths))?;
    lengths.as_flattened_mut().copy_from_slice(&block[end..]);
    block.fill_to(raw_bytes).then_some(())?;
    // Last first, since each chunk then grows over bytes that are no longer needed.
    for (chunk, length) in chunks.zip(&*lengths).rev() {
        let start = end.checked_sub(u16::from_le_bytes(*length).into())?;
        if end - start == chunk.len() {
            block.copy_within(start..end, chunk.start);
        } else {
            let unpacked = &mut unpacked[..chunk.len()];
            decompress_into(&block[start..end], unpacked).ok().filter(|&n| n == chunk.len())?;
            transpose(unpacked, &mut block[chunk.clone()], width, chunk.len() / width);
        }
        end = start;
    }
    (end == 0).then_some(())
}

/// Transposes a matrix of bytes with `rows` of `width`, and copies any bytes after it.
fn transpose(from: &[u8], to: &mut [u8], rows: usize, width: usize) {
    if rows == 1 {
        return to.copy_from_slice(from);
    }
    if rows < 8 || width < 8 {
        let (outer, inner) = (rows.min(width), rows.max(width));
        for (i, j) in (0..outer).flat_map(|i| (0..inner).map(move |j| (i, j))) {
            let (row, column) = if rows < width { (i, j) } else { (j, i) };
            to[column * rows + row] = from[row * width + column];
        }
    } else {
        // The last tile in each direction overlaps the one before it.
        let tiles = |len: usize| (0..len).step_by(8).map(move |start| start.min(len - 8));
        for row in tiles(rows) {
            for column in tiles(width) {
                let (from, to) = (&from[row * width + column..], &mut to[column * rows + row..]);
                transpose_tile(from, width, to, rows);
            }
        }
    }
    to[rows * width..].copy_from_slice(&from[rows * width..]);
}

/// Transposes eight rows of eight bytes as words, by swapping ever larger squares.
#[inline(always)]
fn transpose_tile(from: &[u8], from_stride: usize, to: &mut [u8], to_stride: usize) {
    let mut words = [0; 8];
    for (row, word) in words.iter_mut().enumerate() {
        let mut bytes = [0; 8];
        bytes.copy_from_slice(&from[row * from_stride..][..8]);
        *word = u64::from_le_bytes(bytes);
    }
    for (size, mask) in [(1, 0x00ff_00ff_00ff_00ff), (2, 0xffff_0000_ffff), (4, 0xffff_ffff)] {
        for pair in 0..4 {
            let upper = pair / size * 2 * size + pair % size;
            let swapped = ((words[upper] >> (8 * size)) ^ words[upper + size]) & mask;
            words[upper] ^= swapped << (8 * size);
            words[upper + size] ^= swapped;
        }
    }
    for (row, word) in words.iter().enumerate() {
        to[row * to_stride..][..8].copy_from_slice(&word.to_le_bytes());
    }
}
