//! Group keys as bytes, which are equal where the keys are.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use memweir::containers::KeyIds;

use crate::error::Result;
use crate::resources::Resources;
use crate::rows::{Encoded, RowCodec, canonical, pick};

pub(super) struct GroupKeys {
    columns: Vec<usize>,
    codec: RowCodec,
}

impl GroupKeys {
    pub(super) fn new(input: &Schema, columns: Vec<usize>) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(&pick(input.fields(), &columns), 0)?, columns })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    pub(super) fn encode(&self, batch: &RecordBatch, out: &mut Encoded) -> Result<()> {
        let columns: Vec<_> =
            self.columns.iter().map(|&at| canonical(batch.column(at))).collect::<Result<_>>()?;
        self.codec.encode(&columns, batch.num_rows(), out)
    }

    pub(super) fn decode(&self, keys: &[&[u8]]) -> Result<Vec<ArrayRef>> {
        self.codec.decode(keys)
    }
}

/// The size at which a table that nothing can revoke is full. Its operator's minimum holds it.
pub(super) fn small_table_bytes(resources: &Resources) -> usize {
    (resources.driver_bytes() / 48).clamp(4 * resources.batch_bytes(), 8 << 20)
}

/// What a table takes for the keys of one batch.
pub(super) fn batch_keys_bytes(resources: &Resources) -> usize {
    KeyIds::new().bytes_to_add(resources.batch_rows(), resources.batch_bytes())
}
