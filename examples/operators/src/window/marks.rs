//! Finds the rows that start a partition or a peer group.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

use crate::error::Result;
use crate::rows::{Encoded, RowCodec, canonical, pick};

/// The mark of a row that is a peer of the one before.
pub(super) const PEER: u8 = 0;
/// The mark of a row that starts a peer group, but no partition.
const GROUP: u8 = 1;
/// The mark of a row that starts a partition, and so a peer group.
pub(super) const PARTITION: u8 = 2;

pub(super) struct Marker {
    /// Each mark, with the columns whose change sets it. The stronger mark is last.
    keys: [(u8, Vec<usize>, RowCodec); 2],
}

/// The keys of the last row so far.
#[derive(Default)]
pub(super) struct LastKeys([Option<Vec<u8>>; 2]);

impl Marker {
    pub(super) fn new(
        schema: &Schema,
        partition_by: Vec<usize>,
        order_by: Vec<usize>,
    ) -> Result<Self> {
        let key = |mark, columns: Vec<usize>| {
            RowCodec::new(&pick(schema.fields(), &columns), 0).map(|codec| (mark, columns, codec))
        };
        Ok(Self { keys: [key(GROUP, order_by)?, key(PARTITION, partition_by)?] })
    }

    pub(super) fn mark(&self, batch: &RecordBatch, last: &mut LastKeys) -> Result<Vec<u8>> {
        let (mut marks, mut keys) = (vec![PEER; batch.num_rows()], Encoded::default());
        for ((mark, columns, codec), last) in self.keys.iter().zip(&mut last.0) {
            let columns: Vec<_> =
                pick(batch.columns(), columns).iter().map(canonical).collect::<Result<_>>()?;
            codec.encode(&columns, batch.num_rows(), &mut keys)?;
            let mut previous = last.as_deref();
            for (key, row_mark) in keys.iter().zip(&mut marks) {
                // `memcmp` is very slow on the dangling pointers of empty keys.
                if previous.replace(key).is_none_or(|old| !columns.is_empty() && old != key) {
                    *row_mark = *mark;
                }
            }
            *last = previous.map(<[u8]>::to_vec);
        }
        Ok(marks)
    }
}
