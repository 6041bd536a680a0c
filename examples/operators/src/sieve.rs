//! Drops rows early whose key a join's build side lacks.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::DataType;
use memweir::Lock;
use memweir::containers::KeySieve;
use memweir::spill::{OperatorContext, Spillable};

use crate::error::{OperatorError, Outcome, Result, column_index};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{fixed_values, for_each_value, is_bytes, live_bytes};

/// The most batches that pass untested after one that the sieve did not thin out.
const LONGEST_REST: usize = 64;

/// A smaller batch says too little about the next ones.
const LEAST_SAMPLE_ROWS: usize = 32;

/// The values of one column, roughly, from [`Flow::gather_keys`].
///
/// It only ever saves work. It lets every row pass until it is complete, and again once its memory
/// has been revoked.
#[derive(Clone, Debug)]
pub struct Sieve {
    key_type: DataType,
    state: Arc<Lock<State>>,
}

#[derive(Debug)]
enum State {
    /// So few keys that the right size can wait until their number is known.
    Listing {
        keys: Vec<u64>,
        drivers: usize,
    },
    Filling {
        sieve: KeySieve,
        drivers: usize,
    },
    Complete(Arc<KeySieve>),
    GivenUp,
}

impl State {
    fn complete(&self) -> Option<Arc<KeySieve>> {
        match self {
            Self::Complete(sieve) => Some(Arc::clone(sieve)),
            _ => None,
        }
    }
}

/// One operator instance's way to revoke it.
struct Holder(Arc<Lock<State>>);

impl Spillable for Holder {
    fn revocable_bytes(&self) -> usize {
        let bytes = match &*self.0.lock() {
            State::Listing { keys, .. } => 8 * keys.capacity(),
            State::Filling { sieve, .. } => sieve.allocated_bytes(),
            State::Complete(sieve) => sieve.allocated_bytes(),
            State::GivenUp => 0,
        };
        bytes.div_ceil(Arc::strong_count(&self.0))
    }

    async fn spill(&self, _: &OperatorContext, _: usize) -> Outcome {
        *self.0.lock() = State::GivenUp;
        Ok(())
    }
}

/// Whether equal values of the two types give equal [`words`].
fn have_like_words(one: &DataType, other: &DataType) -> bool {
    let is_number = |data_type: &DataType| {
        data_type.is_decimal()
            || data_type.is_temporal() && !matches!(data_type, DataType::Interval(_))
    };
    one.is_integer() && other.is_integer()
        || is_bytes(one) && is_bytes(other)
        || one == other && is_number(one) && one.primitive_width() <= Some(16)
}

/// 64 bits for each value: a number's low bits, or a string's hash. A NULL's mean nothing.
fn words(column: &ArrayRef, resources: &Resources) -> Vec<u64> {
    fn convert<T: arrow::datatypes::ArrowNativeType + Into<i128>>(column: &ArrayRef) -> Vec<u64> {
        let values = fixed_values(column, size_of::<T>());
        values.typed_data::<T>().iter().map(|&value| value.into() as u64).collect()
    }
    match (column.data_type().primitive_width(), column.data_type().is_unsigned_integer()) {
        (Some(1), true) => convert::<u8>(column),
        (Some(2), true) => convert::<u16>(column),
        (Some(4), true) => convert::<u32>(column),
        (Some(1), false) => convert::<i8>(column),
        (Some(2), false) => convert::<i16>(column),
        (Some(4), false) => convert::<i32>(column),
        (Some(8), _) => convert::<i64>(column),
        (Some(_), _) => convert::<i128>(column),
        (None, _) => {
            let mut hashes = vec![0; column.len()];
            for_each_value(column, |row, value| hashes[row] = resources.hash(value));
            hashes
        }
    }
}

impl Flow {
    /// Passes its rows on, and notes their values of `column` in a sieve for [`sift`](Self::sift).
    ///
    /// The sieve takes at most an eighth of the plan's memory, and only memory that is free. Integers,
    /// decimals, times and strings can be sifted. For other types it lets every row pass.
    pub fn gather_keys(self, column: &str) -> Result<(Flow, Sieve)> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let column = column_index(&schema, column)?;
        let key_type = schema.field(column).data_type().clone();
        if !have_like_words(&key_type, &key_type) {
            return Ok((self, Sieve { key_type, state: Arc::new(Lock::new(State::GivenUp)) }));
        }
        let state =
            Arc::new(Lock::new(State::Listing { keys: Vec::new(), drivers: self.drivers() }));
        let sieve = Sieve { key_type, state: Arc::clone(&state) };
        let step = Step::new("gather keys", resources.batch_bytes() / 4, 0, move |context| {
            let holder = Arc::new(Holder(Arc::clone(&state)));
            let gatherer =
                Gatherer { holder: Arc::clone(&holder), context: context.clone(), resources };
            Operator::new(&context, async move |mut port: Port| {
                while let Some(batch) = port.recv().await {
                    gatherer.add(batch.column(column)).await?;
                    port.send(batch).await;
                }
                gatherer.finish().await
            })
            .with_spillable(holder)
            .with_last_resort()
        });
        Ok((self.then(schema, step), sieve))
    }

    /// Drops most rows whose value of `column` is not in `sieve`, and perhaps those where it is NULL.
    /// While that is few of them, it seldom looks.
    pub fn sift(self, column: &str, sieve: &Sieve) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let column = column_index(&schema, column)?;
        if !have_like_words(schema.field(column).data_type(), &sieve.key_type) {
            return Ok(self);
        }
        let state = Arc::clone(&sieve.state);
        let step = Step::new("sift", 2 * resources.batch_bytes(), 0, move |context| {
            let holder = Arc::new(Holder(Arc::clone(&state)));
            let (own, own_context) = (Arc::clone(&holder), context.clone());
            Operator::new(&context, async move |port: Port| {
                sift(port, &own_context, &own, column, &resources).await
            })
            .with_spillable(holder)
            .with_last_resort()
        });
        Ok(self.then(schema, step))
    }

    /// Like [`sift`](Self::sift), but it drops all rows with a value or none of them, so that no group
    /// of an aggregation further on is left with a part of its rows.
    ///
    /// A sieve that it has begun to use cannot be revoked, so one that is larger than two batches is not used.
    pub fn sift_whole_keys(self, column: &str, sieve: &Sieve) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let column = column_index(&schema, column)?;
        if !have_like_words(schema.field(column).data_type(), &sieve.key_type) {
            return Ok(self);
        }
        let most_bytes = 2 * resources.batch_bytes();
        let (state, pinned) = (Arc::clone(&sieve.state), Arc::new(OnceLock::new()));
        let step = Step::new("sift", 2 * most_bytes, 0, move |context| {
            let (holder, pinned) = (Arc::new(Holder(Arc::clone(&state))), Arc::clone(&pinned));
            let own = Arc::clone(&holder);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(mut batch) = port.recv().await {
                    let sieve = pinned.get_or_init(|| {
                        own.0
                            .lock()
                            .complete()
                            .filter(|sieve| sieve.allocated_bytes() <= most_bytes)
                    });
                    if let Some(sieve) = sieve {
                        let kept = members(sieve, batch.column(column), &resources);
                        batch = keep(batch, kept, &context).await?;
                    }
                    if batch.num_rows() > 0 {
                        port.send(batch).await;
                    }
                }
                Ok(())
            })
            .with_spillable(holder)
            .with_last_resort()
        });
        Ok(self.then(schema, step))
    }
}

struct Gatherer {
    holder: Arc<Holder>,
    context: OperatorContext,
    resources: Resources,
}

impl Gatherer {
    async fn add(&self, column: &ArrayRef) -> Outcome {
        let most_bytes = self.resources.sieve_bytes();
        let is_list_full = match &*self.holder.0.lock() {
            State::Listing { keys, .. } => {
                8 * (keys.len() + column.len()) > most_bytes.min(256 << 10)
            }
            State::Filling { .. } => false,
            State::Complete(_) | State::GivenUp => return Ok(()),
        };
        if is_list_full {
            self.start_filling(most_bytes).await?;
        }
        let words = words(column, &self.resources);
        match &mut *self.holder.0.lock() {
            State::Listing { keys, .. } => keys.extend(words),
            State::Filling { sieve, .. } => sieve.extend(words),
            State::Complete(_) | State::GivenUp => {}
        }
        Ok(())
    }

    /// Moves the listed keys to a sieve of `bytes`, unless another driver has done so.
    async fn start_filling(&self, bytes: usize) -> Outcome {
        // Nothing would revoke it in a task that may not spill.
        let room = match self.context.spill_enabled() {
            true => self.context.reserve_or_spill(|| bytes).await?,
            false => None,
        };
        let state = &mut *self.holder.0.lock();
        if let State::Listing { keys, drivers } = state {
            *state = match room.as_ref().map(|_| KeySieve::try_new(bytes)).transpose()? {
                Some(mut sieve) => {
                    sieve.extend(keys.iter().copied());
                    State::Filling { sieve, drivers: *drivers }
                }
                None => State::GivenUp,
            };
        }
        Ok(())
    }

    async fn finish(&self) -> Outcome {
        let (is_last, listed) = match &mut *self.holder.0.lock() {
            State::Listing { keys, drivers } => (count_down(drivers), Some(keys.len())),
            State::Filling { drivers, .. } => (count_down(drivers), None),
            State::Complete(_) | State::GivenUp => (false, None),
        };
        if !is_last {
            return Ok(());
        }
        if let Some(keys) = listed {
            self.start_filling(KeySieve::bytes_for(keys).min(self.resources.sieve_bytes())).await?;
        }
        let state = &mut *self.holder.0.lock();
        if let State::Filling { mut sieve, .. } = std::mem::replace(state, State::GivenUp)
            && sieve.fill() < 0.5
        {
            // With no room for a smaller copy, it stays as it is.
            let _ = sieve.shrink();
            *state = State::Complete(Arc::new(sieve));
        }
        Ok(())
    }
}

fn count_down(drivers: &mut usize) -> bool {
    *drivers -= 1;
    *drivers == 0
}

async fn sift(
    mut port: Port,
    context: &OperatorContext,
    holder: &Holder,
    column: usize,
    resources: &Resources,
) -> Outcome {
    let (mut rest, mut batches_to_pass) = (0, 0);
    while let Some(mut batch) = port.recv().await {
        let sieve = holder.0.lock().complete().filter(|_| batches_to_pass == 0);
        batches_to_pass -= usize::from(batches_to_pass > 0);
        // The sieve is let go of before any wait, so that a revocation frees it.
        let kept = sieve.map(|sieve| members(&sieve, batch.column(column), resources));
        match kept {
            // Copying the rest would cost more than the join spends on so few.
            Some(kept)
                if kept.len() >= LEAST_SAMPLE_ROWS
                    && kept.count_set_bits() > kept.len() / 8 * 7 =>
            {
                rest = (2 * rest + 1).min(LONGEST_REST);
                batches_to_pass = rest;
            }
            Some(kept) => (rest, batch) = (0, keep(batch, kept, context).await?),
            None => {}
        }
        if batch.num_rows() > 0 {
            port.send(batch).await;
        }
    }
    Ok(())
}

/// The rows that are not NULL, and whose value may be in `sieve`.
fn members(sieve: &KeySieve, column: &ArrayRef, resources: &Resources) -> BooleanBuffer {
    let words = words(column, resources);
    let members = BooleanBuffer::collect_bool(words.len(), |row| sieve.may_contain(words[row]));
    match column.nulls() {
        Some(nulls) => &members & nulls.inner(),
        None => members,
    }
}

async fn keep(
    batch: RecordBatch,
    kept: BooleanBuffer,
    context: &OperatorContext,
) -> Outcome<RecordBatch> {
    let _room = context.reserve(|| live_bytes(batch.columns())).await?;
    Ok(filter_record_batch(&batch, &BooleanArray::new(kept, None)).map_err(OperatorError::Arrow)?)
}
