//! How a host describes a join.

use std::fmt;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::error::ArrowError;

/// Which rows a join gives. The left side is probed, and the right side is built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JoinType {
    /// Each pair with equal keys.
    #[default]
    Inner,
    /// Those, and left rows that have no match.
    Left,
    /// Those, and right rows that have no match.
    Right,
    /// Those, and the rows of both sides that have no match.
    Full,
    /// Each left row that has a match, once.
    Semi,
    /// Each left row that has no match.
    Anti,
    /// SQL's `NOT IN`, on one key: like `Anti`, but a NULL on the right leaves no rows, and a NULL
    /// on the left is kept only if the right side is empty.
    NotIn,
    /// Each left row, with a last column `mark` that says whether it has a match.
    Mark,
    /// Each right row that has a match, once.
    RightSemi,
    /// Each right row that has no match.
    RightAnti,
    /// Each right row, with a last column `mark` that says whether it has a match.
    RightMark,
}

impl JoinType {
    /// Whether the result has columns of both sides.
    pub fn gives_pairs(self) -> bool {
        matches!(self, Self::Inner | Self::Left | Self::Right | Self::Full)
    }

    /// Whether the result has columns of `side`.
    pub fn gives_columns_of(self, side: JoinSide) -> bool {
        let is_right = matches!(self, Self::RightSemi | Self::RightAnti | Self::RightMark);
        self.gives_pairs() || is_right == (side == JoinSide::Right)
    }

    pub(super) fn has_mark(self) -> bool {
        matches!(self, Self::Mark | Self::RightMark)
    }

    pub(super) fn keeps_unmatched_probe(self) -> bool {
        matches!(self, Self::Left | Self::Full | Self::Anti | Self::NotIn | Self::Mark)
    }

    pub(super) fn keeps_unmatched_build(self) -> bool {
        matches!(self, Self::Right | Self::Full | Self::RightAnti | Self::RightMark)
    }

    /// Whether a left row that has no match makes no difference to the result.
    pub fn ignores_unmatched_left(self) -> bool {
        !self.keeps_unmatched_probe()
    }

    /// Whether a probe row is output unpaired.
    pub(super) fn gives_unpaired_probe(self, is_matched: bool) -> bool {
        match is_matched {
            true => matches!(self, Self::Semi | Self::Mark),
            false => self.keeps_unmatched_probe(),
        }
    }

    /// Whether a build row is output unpaired.
    pub(super) fn gives_unpaired_build(self, is_matched: bool) -> bool {
        match is_matched {
            true => matches!(self, Self::RightSemi | Self::RightMark),
            false => self.keeps_unmatched_build(),
        }
    }

    /// Whether it must know which probe rows have a match.
    pub(super) fn flags_probe_matches(self) -> bool {
        self.gives_unpaired_probe(true) || self.gives_unpaired_probe(false)
    }

    /// Whether it must know which build rows have a match.
    pub(super) fn flags_build_matches(self) -> bool {
        self.gives_unpaired_build(true) || self.gives_unpaired_build(false)
    }
}

/// One input of a join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinSide {
    /// The one that is probed.
    Left,
    /// The one that is built.
    Right,
}

pub(super) type Predicate =
    Arc<dyn Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + Send + Sync>;

/// Describes a join for [`Flow::join`](crate::Flow::join).
#[derive(Clone)]
pub struct Join {
    pub(super) join_type: JoinType,
    pub(super) keys: [Vec<String>; 2],
    pub(super) columns: Option<[Vec<String>; 2]>,
    pub(super) condition: Option<(Vec<(JoinSide, String)>, Predicate)>,
    pub(super) guard: Option<String>,
    pub(super) nulls_match: bool,
}

impl Join {
    /// Joins where each left column equals the right column that it is paired with. With no keys,
    /// every left row is paired with every right row.
    pub fn new(join_type: JoinType, on: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let (left, right) = on
            .iter()
            .map(|(left, right)| (left.as_ref().to_owned(), right.as_ref().to_owned()))
            .unzip();
        let (columns, condition, guard, nulls_match) = Default::default();
        Self { join_type, keys: [left, right], columns, condition, guard, nulls_match }
    }

    /// Gives only these columns of each side, so that no others are stored or spilled.
    pub fn keeping(self, left: &[&str], right: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self { columns: Some([owned(left), owned(right)]), ..self }
    }

    /// Counts a pair with equal keys as a match only where `predicate` is true, like the rest of an
    /// `ON` clause. It is given batches of pairs that have `columns`, in that order.
    pub fn provided(
        self,
        columns: &[(JoinSide, &str)],
        predicate: impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + Send + Sync + 'static,
    ) -> Self {
        let columns = columns.iter().map(|&(side, name)| (side, name.to_owned())).collect();
        Self { condition: Some((columns, Arc::new(predicate))), ..self }
    }

    /// Gives a left row no match unless its boolean `column` is true. Unlike a
    /// [condition](Self::provided), that is decided before any of its pairs is made.
    pub fn guarded_by(self, column: &str) -> Self {
        Self { guard: Some(column.to_owned()), ..self }
    }

    /// Lets a NULL in a key equal a NULL, as `IS NOT DISTINCT FROM` does.
    pub fn matching_nulls(self) -> Self {
        Self { nulls_match: true, ..self }
    }

    pub(super) fn may_filter_left(&self) -> bool {
        self.join_type.ignores_unmatched_left() && !self.nulls_match
    }
}

impl fmt::Debug for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Join")
            .field("join_type", &self.join_type)
            .field("keys", &self.keys)
            .finish_non_exhaustive()
    }
}
