//! Runtime filters: Bloom filters of a join's build keys, which drop probe rows early.

mod apply;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{ArrowNativeType, DataType};
use memweir::Lock;
use memweir::containers::KeySieve;
use memweir::spill::{OperatorContext, Spillable};

use crate::error::{Outcome, Result, column_index};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{fixed_values, is_bytes, with_bytes};

/// A list of keys up to this size is not reserved for.
const SHORT_LIST_BYTES: usize = 256 << 10;

/// A Bloom filter of one column's values, from [`Flow::build_runtime_filter`].
///
/// It only ever saves work. It lets every row pass until it is complete, and again once its memory
/// has been revoked.
#[derive(Clone, Debug)]
pub struct RuntimeFilter {
    key_type: DataType,
    state: Arc<Lock<State>>,
}

#[derive(Debug)]
enum State {
    /// The keys are few, and are listed so that the filter can be sized once their number is known.
    Listing {
        keys: Vec<u64>,
        drivers: usize,
    },
    Filling {
        filter: KeySieve,
        drivers: usize,
    },
    Complete(Arc<KeySieve>),
    Disabled,
}

impl State {
    fn complete(&self) -> Option<Arc<KeySieve>> {
        match self {
            Self::Complete(filter) => Some(Arc::clone(filter)),
            _ => None,
        }
    }
}

/// One operator instance's reference to the filter, through which it is revoked.
struct Revocable(Arc<Lock<State>>);

impl Spillable for Revocable {
    fn revocable_bytes(&self) -> usize {
        let bytes = match &*self.0.lock() {
            State::Listing { keys, .. } => 8 * keys.capacity(),
            State::Filling { filter, .. } => filter.allocated_bytes(),
            State::Complete(filter) => filter.allocated_bytes(),
            State::Disabled => 0,
        };
        bytes.div_ceil(Arc::strong_count(&self.0))
    }

    async fn spill(&self, _: &OperatorContext, _: usize) -> Outcome {
        *self.0.lock() = State::Disabled;
        Ok(())
    }
}

/// Whether equal values of the two types give a [`KeyReader`] equal words.
fn have_equal_key_words(one: &DataType, other: &DataType) -> bool {
    let is_number = |data_type: &DataType| {
        data_type.is_decimal()
            || data_type.is_temporal() && !matches!(data_type, DataType::Interval(_))
    };
    one.is_integer() && other.is_integer()
        || is_bytes(one) && is_bytes(other)
        || one == other && is_number(one) && one.primitive_width() <= Some(16)
}

/// Takes 64 bits for each row of a column: a number's low bits, or a string's hash. The word of a
/// NULL is arbitrary.
trait KeyReader {
    fn read(self, word_of: impl Fn(u32) -> u64);
}

/// Gives `reader` the words of `column`. A string is hashed only if the reader asks for its row.
fn read_key_words(column: &ArrayRef, resources: &Resources, reader: impl KeyReader) {
    fn numbers<T: ArrowNativeType + Into<i128>>(column: &ArrayRef, reader: impl KeyReader) {
        let values = fixed_values(column, size_of::<T>());
        let values = values.typed_data::<T>();
        reader.read(|row| values[row as usize].into() as u64);
    }
    match (column.data_type().primitive_width(), column.data_type().is_unsigned_integer()) {
        (Some(1), true) => numbers::<u8>(column, reader),
        (Some(2), true) => numbers::<u16>(column, reader),
        (Some(4), true) => numbers::<u32>(column, reader),
        (Some(1), false) => numbers::<i8>(column, reader),
        (Some(2), false) => numbers::<i16>(column, reader),
        (Some(4), false) => numbers::<i32>(column, reader),
        (Some(8), _) => numbers::<i64>(column, reader),
        (Some(_), _) => numbers::<i128>(column, reader),
        (None, _) => with_bytes!(column, |value_at| {
            reader.read(|row| resources.hash(value_at(row as usize)));
        }),
    }
}

/// Is given the word of each row.
impl KeyReader for &mut [u64] {
    fn read(self, word_of: impl Fn(u32) -> u64) {
        self.iter_mut().enumerate().for_each(|(row, word)| *word = word_of(row as u32));
    }
}

impl Flow {
    /// Passes its rows on, and adds their values of `column` to a filter for
    /// [`apply_runtime_filter`](Self::apply_runtime_filter).
    ///
    /// The filter takes at most an eighth of the plan's memory, and only memory that is free.
    /// Integers, decimals, times and strings can be filtered. For other types it lets every row
    /// pass.
    pub fn build_runtime_filter(self, column: &str) -> Result<(Flow, RuntimeFilter)> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let column = column_index(&schema, column)?;
        let key_type = schema.field(column).data_type().clone();
        if !have_equal_key_words(&key_type, &key_type) {
            return Ok((
                self,
                RuntimeFilter { key_type, state: Arc::new(Lock::new(State::Disabled)) },
            ));
        }
        let state =
            Arc::new(Lock::new(State::Listing { keys: Vec::new(), drivers: self.drivers() }));
        let filter = RuntimeFilter { key_type, state: Arc::clone(&state) };
        let step =
            Step::new("runtime filter build", resources.batch_bytes() / 4, 0, move |context| {
                let revocable = Arc::new(Revocable(Arc::clone(&state)));
                let builder = FilterBuilder {
                    revocable: Arc::clone(&revocable),
                    context: context.clone(),
                    resources,
                };
                Operator::new(&context, async move |mut port: Port| {
                    while let Some(batch) = port.recv().await {
                        builder.add(batch.column(column)).await?;
                        port.send(batch).await;
                    }
                    builder.finish().await
                })
                .with_spillable(revocable)
                .with_last_resort()
            });
        Ok((self.then(schema, step), filter))
    }
}

struct FilterBuilder {
    revocable: Arc<Revocable>,
    context: OperatorContext,
    resources: Resources,
}

impl FilterBuilder {
    async fn add(&self, column: &ArrayRef) -> Outcome {
        if matches!(*self.revocable.0.lock(), State::Complete(_) | State::Disabled) {
            return Ok(());
        }
        let mut key_words = vec![0; column.len()];
        read_key_words(column, &self.resources, &mut key_words[..]);
        if !self.list(&key_words)? {
            self.start_filling(self.resources.runtime_filter_bytes()).await?;
            if let State::Filling { filter, .. } = &mut *self.revocable.0.lock() {
                filter.extend(key_words);
            }
        }
        Ok(())
    }

    /// Adds to the list, if there is one and it may grow. The largest filter takes milliseconds to
    /// clear and to fold, which a list saves.
    fn list(&self, key_words: &[u64]) -> Outcome<bool> {
        let State::Listing { keys, .. } = &mut *self.revocable.0.lock() else { return Ok(false) };
        let most_bytes = self.resources.runtime_filter_bytes();
        let capacity = (keys.len() + key_words.len()).next_power_of_two();
        let mut room = None;
        if capacity > keys.capacity() && 8 * capacity > most_bytes.min(SHORT_LIST_BYTES) {
            if 8 * capacity <= most_bytes / 4 && self.context.may_spill_early() {
                room = self.context.tracker().try_reserve_optional(8 * capacity)?;
            }
            if room.is_none() {
                return Ok(false);
            }
        }
        keys.reserve_exact(capacity - keys.len());
        keys.extend(key_words);
        Ok(true)
    }

    /// Moves the listed keys to a filter of `bytes`, unless another driver has done so.
    async fn start_filling(&self, bytes: usize) -> Outcome {
        if !matches!(*self.revocable.0.lock(), State::Listing { .. }) {
            return Ok(());
        }
        // Nothing would revoke it in a task that may not spill.
        let room = match self.context.may_spill_early() {
            true => self.context.reserve_or_spill(|| bytes).await?,
            false => None,
        };
        let state = &mut *self.revocable.0.lock();
        if let State::Listing { keys, drivers } = state {
            *state = match room.as_ref().map(|_| KeySieve::try_new(bytes)).transpose()? {
                Some(mut filter) => {
                    filter.extend(keys.iter().copied());
                    State::Filling { filter, drivers: *drivers }
                }
                None => State::Disabled,
            };
        }
        Ok(())
    }

    async fn finish(&self) -> Outcome {
        let (is_last, listed) = match &mut *self.revocable.0.lock() {
            State::Listing { keys, drivers } => (count_down(drivers), Some(keys.len())),
            State::Filling { drivers, .. } => (count_down(drivers), None),
            State::Complete(_) | State::Disabled => (false, None),
        };
        if !is_last {
            return Ok(());
        }
        if let Some(keys) = listed {
            self.start_filling(
                KeySieve::bytes_for(keys).min(self.resources.runtime_filter_bytes()),
            )
            .await?;
        }
        let state = &mut *self.revocable.0.lock();
        if let State::Filling { mut filter, .. } = std::mem::replace(state, State::Disabled)
            && filter.fill() < 0.5
        {
            // With no room for a smaller copy, it stays as it is.
            let _ = filter.shrink();
            *state = State::Complete(Arc::new(filter));
        }
        Ok(())
    }
}

fn count_down(drivers: &mut usize) -> bool {
    *drivers -= 1;
    *drivers == 0
}
