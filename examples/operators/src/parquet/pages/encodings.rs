//! Reads the levels and lengths in a page, without decoding its values.
//!
//! Each reader ends where its bytes do. The decoder reports such damage.

use std::iter;

use parquet_rs::basic::Encoding;
use parquet_rs::column::page::Page;
use parquet_rs::schema::types::ColumnDescriptor;

use crate::parquet::thrift::{Cursor, Fault};

/// Numbers of `width` bits each, low bits first.
#[derive(Default)]
struct Packed<'a> {
    bytes: &'a [u8],
    width: usize,
    next: usize,
    count: usize,
}

impl<'a> Packed<'a> {
    /// The last group of a page may lack its padding.
    fn take(cursor: &mut Cursor<'a>, width: usize, count: usize) -> Option<Self> {
        let bytes = count.saturating_mul(width).div_ceil(8).min(cursor.0.len());
        (width <= 32).then_some(Self { bytes: cursor.take(bytes).ok()?, width, next: 0, count })
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

impl Iterator for Packed<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let bit = (self.next < self.count).then_some(self.next * self.width)?;
        self.next += 1;
        let word = little_endian(self.bytes.get(bit / 8..)?) >> (bit % 8);
        Some((word & ((1 << self.width) - 1)) as usize)
    }
}

/// The hybrid of run-length encoding and bit packing. Each item is a number and how often it
/// repeats.
pub(super) struct Runs<'a> {
    rest: Cursor<'a>,
    width: usize,
    packed: Packed<'a>,
    /// A run that comes before the encoded ones.
    first: Option<(usize, usize)>,
}

impl<'a> Runs<'a> {
    fn new(bytes: &'a [u8], width: usize) -> Self {
        Self { rest: Cursor(bytes), width, packed: Packed::default(), first: None }
    }

    pub(super) fn expanded(self) -> impl Iterator<Item = usize> {
        self.flat_map(|(number, count)| iter::repeat_n(number, count))
    }
}

impl Iterator for Runs<'_> {
    type Item = (usize, usize);

    #[inline]
    fn next(&mut self) -> Option<(usize, usize)> {
        loop {
            if let Some(run) = self.packed.next().map(|one| (one, 1)).or_else(|| self.first.take())
            {
                return Some(run);
            }
            let header = self.rest.varint().ok()? as usize;
            if header & 1 == 0 {
                let number = little_endian(self.rest.take(self.width.div_ceil(8)).ok()?);
                return Some((number as usize, header >> 1));
            }
            self.packed = Packed::take(&mut self.rest, self.width, (header >> 1).checked_mul(8)?)?;
        }
    }
}

/// The three sections of a data page.
pub(super) struct Sections<'a> {
    pub(super) repetitions: Runs<'a>,
    pub(super) definitions: Runs<'a>,
    pub(super) values: &'a [u8],
}

impl<'a> Sections<'a> {
    pub(super) fn of(page: &'a Page, column: &ColumnDescriptor) -> Result<Self, Fault> {
        let (mut rest, count) = (Cursor(page.buffer()), page.num_values() as usize);
        let layouts = match *page {
            Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
                [(rep_level_encoding, None), (def_level_encoding, None)]
            }
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                [rep_levels_byte_len, def_levels_byte_len].map(|bytes| (Encoding::RLE, Some(bytes)))
            }
            Page::DictionaryPage { .. } => return Err(Fault::Invalid),
        };
        let mut levels = |highest: i16, (encoding, bytes): (Encoding, Option<u32>)| {
            let width = (i16::BITS - highest.leading_zeros()) as usize;
            let mut runs = Runs::new(rest.take(bytes.unwrap_or(0) as usize)?, width);
            match (highest, encoding, bytes) {
                (0, ..) => runs.first = Some((0, count)),
                (_, _, Some(_)) => {}
                (_, Encoding::RLE, None) => {
                    let bytes = little_endian(rest.take(4)?);
                    runs.rest = Cursor(rest.take(bytes as usize)?);
                }
                _ => runs.packed = Packed::take(&mut rest, width, count).ok_or(Fault::Invalid)?,
            }
            Ok(runs)
        };
        let repetitions = levels(column.max_rep_level(), layouts[0])?;
        let definitions = levels(column.max_def_level(), layouts[1])?;
        Ok(Self { repetitions, definitions, values: rest.0 })
    }
}

/// The length of each string of a dictionary.
pub(super) fn entry_lengths(dictionary: &[u8]) -> impl Iterator<Item = u32> {
    let mut rest = Cursor(dictionary);
    iter::from_fn(move || {
        let length = little_endian(rest.take(4).ok()?);
        rest.take(length as usize).ok().map(|_| length as u32)
    })
}

/// The dictionary entry of each value.
pub(super) fn keys(values: &[u8]) -> impl Iterator<Item = usize> {
    let (&width, runs) = values.split_first().unwrap_or((&0, &[]));
    Runs::new(runs, width.into()).expanded()
}

/// How much each string shares with the one before. These lengths come first in the page, as
/// differences that are packed in blocks.
pub(super) fn prefix_lengths(values: &[u8]) -> Result<impl Iterator<Item = usize>, Fault> {
    let mut rest = Cursor(values);
    let (block, miniblocks) = (rest.varint()? as usize, rest.varint()? as usize);
    let (count, first) = (rest.varint()? as usize, rest.zigzag()? as i32);
    let miniblock = block.checked_div(miniblocks).ok_or(Fault::Invalid)?;
    let (mut least, mut widths) = (0, Cursor(&[]));
    let next_miniblock = move || {
        if widths.0.is_empty() {
            (least, widths) = (rest.zigzag().ok()? as i32, Cursor(rest.take(miniblocks).ok()?));
        }
        let packed = Packed::take(&mut rest, widths.byte().ok()?.into(), miniblock)?;
        Some(packed.map(move |above| least.wrapping_add(above as i32)))
    };
    let differences = iter::once(first).chain(iter::from_fn(next_miniblock).flatten());
    Ok(differences.take(count).scan(0_i32, |length, difference| {
        *length = length.wrapping_add(difference);
        usize::try_from(*length).ok()
    }))
}
