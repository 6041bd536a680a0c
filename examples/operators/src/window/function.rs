//! What a window computes, and the traits through which a host adds functions of its own.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use arrow::datatypes::FieldRef;
use memweir::Error;

/// One result column of a window.
#[derive(Clone, Debug)]
pub struct WindowCall {
    /// The column. The function's values are cast to its type.
    pub field: FieldRef,
    /// What fills it.
    pub function: Function,
}

/// A window function. Its arguments are the names of input columns.
#[derive(Clone, Debug)]
pub enum Function {
    /// A function of the row's place in its partition.
    Ranking(Ranking),
    /// One value of the frame. `first_value`, `last_value`, `lag` and `lead` are all of this kind.
    Nth {
        /// The column to take it from.
        argument: String,
        /// The rows to choose from.
        frame: Frame,
        /// 1 is the frame's first row, and -1 its last.
        nth: i64,
        /// Rows in which the argument is NULL are not counted.
        ignores_nulls: bool,
        /// An array of one value, for a frame that has no such row.
        default: ArrayRef,
    },
    /// The frame's value that sorts first, by Arrow's order, or NULL if it has only NULLs. It holds
    /// one value for each batch in the frame, where an accumulator that retracts may need all.
    Extreme {
        /// The column to take it from.
        argument: String,
        /// The rows to choose from.
        frame: Frame,
        /// `max` and not `min`.
        descending: bool,
    },
    /// A host's aggregate of the frame.
    Aggregate {
        /// The columns that the accumulator is given.
        arguments: Vec<String>,
        /// The rows to aggregate.
        frame: Frame,
        /// Makes the accumulator that serves all partitions in turn.
        accumulator: Factory<dyn FrameAccumulator>,
    },
    /// A host's function of the partition's rows.
    Custom {
        /// The columns that the evaluator is given.
        arguments: Vec<String>,
        /// What a call of the evaluator allocates for each row that it holds, besides two copies.
        row_bytes: usize,
        /// Makes the evaluator that serves all partitions in turn.
        evaluator: Factory<dyn PartitionEvaluator>,
    },
}

/// SQL's functions of these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    /// The row's number, from one.
    RowNumber,
    /// The number of its first peer.
    Rank,
    /// The number of its peer group.
    DenseRank,
    /// The share of the other rows that come before its first peer.
    PercentRank,
    /// The share of the rows up to its last peer.
    CumeDist,
    /// The number of its bucket, among this many of nearly equal size. The larger ones come first.
    Ntile(std::num::NonZeroU64),
}

/// The rows from one bound to another, both included, within the current row's partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// Its first row.
    pub start: Bound,
    /// Its last row.
    pub end: Bound,
}

impl Frame {
    /// The whole partition.
    pub const PARTITION: Self = Self { start: Bound::Unbounded, end: Bound::Unbounded };
}

/// One end of a [`Frame`]. A negative offset precedes the current row.
#[derive(Clone, Debug, PartialEq)]
pub enum Bound {
    /// That end of the partition.
    Unbounded,
    /// The row at this offset.
    Rows(i64),
    /// That end of the peer group at this offset. `RANGE CURRENT ROW` is `Groups(0)`.
    Groups(i64),
    /// That end of the rows whose key is within an offset of the current row's.
    Range(RangeOffset),
}

type Shift = dyn Fn(&ArrayRef) -> Result<ArrayRef, Error> + Send + Sync;

/// The offset of a `RANGE` bound. The arithmetic is the host's.
#[derive(Clone)]
pub struct RangeOffset {
    /// The column that each partition is sorted by.
    pub key: String,
    /// How it is sorted.
    pub options: SortOptions,
    /// `FOLLOWING` and not `PRECEDING`.
    pub follows: bool,
    /// Gives the bound's value for each key. NULL, for a key that is not, means that it overflowed.
    pub shift: Arc<Shift>,
}

impl PartialEq for RangeOffset {
    fn eq(&self, other: &Self) -> bool {
        (&self.key, self.options, self.follows) == (&other.key, other.options, other.follows)
            && Arc::ptr_eq(&self.shift, &other.shift)
    }
}

impl fmt::Debug for RangeOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeOffset").field("key", &self.key).finish_non_exhaustive()
    }
}

/// Makes the state of a host's function. It is also called while the plan is built.
pub struct Factory<T: ?Sized>(Arc<dyn Fn() -> Box<T> + Send + Sync>);

impl<T: ?Sized> Factory<T> {
    /// `make` should allocate little.
    pub fn new(make: impl Fn() -> Box<T> + Send + Sync + 'static) -> Self {
        Self(Arc::new(make))
    }

    pub(super) fn make(&self) -> Box<T> {
        (self.0)()
    }
}

impl<T: ?Sized> Clone for Factory<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: ?Sized> fmt::Debug for Factory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Factory")
    }
}

/// The state of an aggregate function over a frame that only moves forward.
///
/// Rows are retracted in the order that they were added. Rows that share a frame share one result.
pub trait FrameAccumulator: Send {
    /// Starts a partition, with no rows in the frame. The results so far are kept.
    fn reset(&mut self) -> Result<(), Error>;

    /// Adds `rows` of `arguments` to the frame.
    fn add(&mut self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<(), Error>;

    /// Removes them again. It is not called if the frame's start is unbounded.
    fn retract(&mut self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<(), Error>;

    /// Appends the frame's result to the results, and returns its bytes if results vary in size.
    fn evaluate(&mut self, is_empty: bool) -> Result<usize, Error>;

    /// Takes the results, of which there is at least one.
    fn take_results(&mut self) -> Result<ArrayRef, Error>;

    /// What the state holds. It is asked rarely enough that it may walk the state.
    fn state_bytes(&self) -> usize;
}

/// The state of a function that is shown each partition's rows once, in order.
///
/// It gives one result for each row, in order, as early as it can.
pub trait PartitionEvaluator: Send {
    /// Takes the partition's next `rows`, and gives any further results that it now knows.
    fn push(&mut self, arguments: Vec<ArrayRef>, rows: usize) -> Result<Option<ArrayRef>, Error>;

    /// Ends the partition, and gives its remaining results.
    fn finish(&mut self) -> Result<Option<ArrayRef>, Error>;

    /// How many of the latest rows it still holds.
    fn held_rows(&self) -> usize;
}
