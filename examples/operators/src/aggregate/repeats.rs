//! Finds the rows of a batch that repeat an earlier row's key, before any key is encoded.
//!
//! Columns are read as words for which equal words mean equal values: numbers, string views and
//! dictionary keys. A direct-mapped table gives each row the last one with its hash, and the two are
//! compared. No step branches on the data. A repeat that is missed is only encoded and looked up
//! again. So runs of equal keys, and keys with few values, cost one lookup for each key in a batch.

use std::hint::select_unpredictable;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{cast, take_arrays};
use arrow::datatypes::DataType;

use crate::error::Result;
use crate::rows::fixed_values;

/// After a batch whose keys were not halved, so many are passed on as they are.
const SKIPPED_BATCHES: usize = 31;

/// A smaller batch says too little about the next ones.
const LEAST_ROWS: usize = 32;

#[derive(Default)]
pub(super) struct RepeatFinder {
    batches_to_skip: usize,
}

/// A batch's key columns, perhaps without the rows that repeat a key.
pub(super) struct KeyColumns {
    pub(super) columns: Vec<ArrayRef>,
    /// For each row of the batch, its row in `columns`. `None` if none was left out.
    pub(super) key_of_row: Option<Vec<u32>>,
}

impl RepeatFinder {
    pub(super) fn collapse(&mut self, columns: Vec<ArrayRef>) -> Result<KeyColumns> {
        let rows = columns.first().map_or(0, |column| column.len());
        if rows >= LEAST_ROWS {
            if self.batches_to_skip > 0 {
                self.batches_to_skip -= 1;
            } else if let Some((kept, key_of_row)) = find_repeats(&columns, rows)? {
                let columns = take_arrays(&columns, &UInt32Array::from(kept), None)?;
                return Ok(KeyColumns { columns, key_of_row: Some(key_of_row) });
            } else {
                self.batches_to_skip = SKIPPED_BATCHES;
            }
        }
        Ok(KeyColumns { columns, key_of_row: None })
    }
}

/// The rows to keep, and for each row its position among those. `None` unless that halves them.
fn find_repeats(columns: &[ArrayRef], rows: usize) -> Result<Option<(Vec<u32>, Vec<u32>)>> {
    let mut lanes = Vec::new();
    for column in columns {
        if !add_lanes(column, &mut lanes)? {
            return Ok(None);
        }
    }
    let mut hashes = vec![0; rows];
    lanes.iter().for_each(|lane| lane.run(Mix(&mut hashes)));

    let bits = rows.next_power_of_two().ilog2();
    let mut last_rows = vec![0; 1 << bits];
    let replace = |(row, hash): (usize, &u64)| {
        std::mem::replace(&mut last_rows[(hash >> (u64::BITS - bits)) as usize], row as u32)
    };
    let mut earlier: Vec<u32> = hashes.iter().enumerate().map(replace).collect();
    drop((hashes, last_rows));

    let mut repeats = vec![true; rows];
    repeats[0] = false;
    lanes.iter().for_each(|lane| lane.run(Compare { earlier: &earlier, repeats: &mut repeats }));

    // Each row's entry in `earlier` becomes its position among the kept rows.
    let (mut kept, mut count) = (vec![0; rows], 0);
    for (row, &repeats) in repeats.iter().enumerate() {
        earlier[row] = select_unpredictable(repeats, earlier[earlier[row] as usize], count as u32);
        kept[count] = row as u32;
        count += usize::from(!repeats);
    }
    kept.truncate(count);
    Ok((2 * count <= rows).then_some((kept, earlier)))
}

/// One word for each row.
enum Lane {
    Bits(BooleanBuffer),
    /// Values, and their width.
    Words(Buffer, usize),
}

/// Adds the lanes that tell apart the values of `column`, and says whether it has any.
fn add_lanes(column: &dyn Array, lanes: &mut Vec<Lane>) -> Result<bool> {
    let width = match column.data_type() {
        DataType::Dictionary(..) => return add_lanes(column.as_any_dictionary().keys(), lanes),
        // A view holds a short string itself.
        DataType::Utf8 | DataType::LargeUtf8 => {
            return add_lanes(&cast(column, &DataType::Utf8View)?, lanes);
        }
        DataType::Utf8View | DataType::BinaryView => Some(size_of::<u128>()),
        other => other.primitive_width(),
    };
    lanes.push(match (width, column.as_boolean_opt()) {
        (Some(width @ ..=16), _) => Lane::Words(fixed_values(column, width), width),
        (_, Some(flags)) => Lane::Bits(flags.values().clone()),
        _ => return Ok(false),
    });
    let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
    lanes.extend(nulls.map(|nulls| Lane::Bits(nulls.inner().clone())));
    Ok(true)
}

impl Lane {
    fn run(&self, pass: impl Pass) {
        match self {
            Self::Bits(bits) => pass.run(&bits.iter().map(|bit| [bit.into()]).collect::<Vec<_>>()),
            Self::Words(values, 1) => pass.run(values.as_chunks::<1>().0),
            Self::Words(values, 2) => pass.run(values.as_chunks::<2>().0),
            Self::Words(values, 4) => pass.run(values.as_chunks::<4>().0),
            Self::Words(values, 8) => pass.run(values.as_chunks::<8>().0),
            Self::Words(values, _) => pass.run(values.as_chunks::<16>().0),
        }
    }
}

/// A loop over a lane, compiled for each width.
trait Pass {
    fn run<const WIDTH: usize>(self, words: &[[u8; WIDTH]]);
}

/// Mixes each row's word into its hash, whose top bits then depend on all of them. It needs no
/// seed, since a collision costs nothing but a missed repeat.
struct Mix<'a>(&'a mut [u64]);

impl Pass for Mix<'_> {
    fn run<const WIDTH: usize>(self, words: &[[u8; WIDTH]]) {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        for (hash, word) in self.0.iter_mut().zip(words) {
            for part in word.chunks(8) {
                let mut bytes = [0; 8];
                bytes[..part.len()].copy_from_slice(part);
                let mixed = hash.rotate_left(26) ^ u64::from_le_bytes(bytes);
                *hash = mixed.wrapping_mul(GOLDEN_RATIO);
            }
        }
    }
}

/// Clears the flag of each row whose word differs from that of its `earlier` row.
struct Compare<'a> {
    earlier: &'a [u32],
    repeats: &'a mut [bool],
}

impl Pass for Compare<'_> {
    fn run<const WIDTH: usize>(self, words: &[[u8; WIDTH]]) {
        for ((repeats, &earlier), word) in self.repeats.iter_mut().zip(self.earlier).zip(words) {
            *repeats &= *word == words[earlier as usize];
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{BooleanArray, Int64Array};

    use super::*;

    fn ints(values: impl Iterator<Item = Option<i64>>) -> ArrayRef {
        Arc::new(values.collect::<Int64Array>())
    }

    #[test]
    fn rows_map_to_kept_rows_with_their_own_keys() {
        let rng = &mut memweir_testing::seeded_rng();
        let mut numbers = || ints((0..2001).map(|_| [None, Some(0), Some(1)][rng.usize(..3)]));
        let dictionary = DataType::Dictionary(DataType::Int8.into(), DataType::Int64.into());
        let mut kinds = vec![dictionary, DataType::Decimal128(9, 2), DataType::Boolean];
        kinds.extend([DataType::Int16, DataType::Float32, DataType::Utf8, DataType::Utf8View]);
        for kind in kinds {
            let columns = [cast(&numbers(), &kind).unwrap(), numbers()].map(|it| it.slice(1, 2000));
            let found = RepeatFinder::default().collapse(columns.to_vec()).unwrap();
            let key_of_row = UInt32Array::from(found.key_of_row.unwrap());
            let rebuilt = take_arrays(&found.columns, &key_of_row, None).unwrap();
            assert_eq!(rebuilt, columns);
        }
    }

    #[test]
    fn a_run_keeps_one_row_and_unique_keys_are_left_alone_for_a_while() {
        let flags: ArrayRef = Arc::new(BooleanArray::from(vec![true; 400]));
        let runs = vec![ints((0..400).map(|row| Some(row / 4))), flags];
        let mut finder = RepeatFinder::default();
        let mut kept = |columns| finder.collapse(columns).unwrap().columns[0].len();
        assert_eq!([kept(runs.clone()), kept(vec![ints((0..400).map(Some))])], [100, 400]);
        assert!((0..SKIPPED_BATCHES).all(|_| kept(runs.clone()) == 400));
        assert_eq!(kept(runs), 100);
    }
}
