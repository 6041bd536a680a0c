//! Hybrid hash join.
//!
//! The build side is partitioned by hash, and as many partitions as fit stay in memory. Probe rows
//! of those are joined at once. The others follow their partitions to disk, and the pairs are
//! joined afterwards.

mod build;
mod matcher;
mod probe;
mod restore;
mod side;
mod state;
mod table;

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use memweir::spill::{Latch, SpillLayout};
use side::Side;
use state::JoinState;

use crate::error::{OperatorError, Result, column_indices};
use crate::plan::{Flow, Step};
use crate::resources::Resources;
use crate::rows::{common_type, null_row_bytes, nullable, pick};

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
}

impl JoinType {
    /// Whether the result has columns of the right side.
    pub fn gives_pairs(self) -> bool {
        matches!(self, Self::Inner | Self::Left | Self::Right | Self::Full)
    }

    fn keeps_unmatched_probe(self) -> bool {
        matches!(self, Self::Left | Self::Full | Self::Anti | Self::NotIn)
    }

    fn keeps_unmatched_build(self) -> bool {
        matches!(self, Self::Right | Self::Full)
    }
}

/// Describes a join for [`Flow::join`].
#[derive(Clone, Debug)]
pub struct Join {
    join_type: JoinType,
    keys: [Vec<String>; 2],
    columns: Option<[Vec<String>; 2]>,
}

impl Join {
    /// Joins where each left column equals the right column that it is paired with.
    pub fn new(join_type: JoinType, on: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let (left, right) = on
            .iter()
            .map(|(left, right)| (left.as_ref().to_owned(), right.as_ref().to_owned()))
            .unzip();
        Self { join_type, keys: [left, right], columns: None }
    }

    /// Gives only these columns of each side, so that no others are stored or spilled.
    pub fn keeping(self, left: &[&str], right: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self { columns: Some([owned(left), owned(right)]), ..self }
    }
}

/// What the instances of one join share, and never change.
struct Shape {
    join_type: JoinType,
    probe: Side,
    build: Side,
    schema: SchemaRef,
    resources: Resources,
    layout: SpillLayout,
    /// How many rows fill a batch with the NULLs of the probe side, and of the build side.
    padded_rows: [usize; 2],
}

impl Shape {
    fn new(left: &SchemaRef, right: &SchemaRef, join: &Join, resources: Resources) -> Result<Self> {
        let join_type = join.join_type;
        let (left_keys, right_keys) =
            (column_indices(left, &join.keys[0])?, column_indices(right, &join.keys[1])?);
        match left_keys.len() {
            0 => return Err(OperatorError::InvalidPlan("a join needs at least one key")),
            2.. if join_type == JoinType::NotIn => {
                return Err(OperatorError::InvalidPlan("a NOT IN join takes one key"));
            }
            _ => {}
        }
        let pairs = left_keys.iter().zip(&right_keys);
        let key_types: Vec<DataType> = pairs
            .map(|(&l, &r)| common_type(left.field(l), right.field(r)))
            .collect::<Result<_>>()?;
        let (left_columns, mut right_columns) = match &join.columns {
            Some([left_names, right_names]) => {
                (column_indices(left, left_names)?, column_indices(right, right_names)?)
            }
            None => ((0..left.fields().len()).collect(), (0..right.fields().len()).collect()),
        };
        if !join_type.gives_pairs() {
            right_columns.clear();
        }

        let padded = |fields: Vec<FieldRef>, is_padded: bool| {
            if is_padded { fields.iter().map(nullable).collect() } else { fields }
        };
        let mut fields =
            padded(pick(left.fields(), &left_columns), join_type.keeps_unmatched_build());
        let right_fields =
            padded(pick(right.fields(), &right_columns), join_type.keeps_unmatched_probe());
        for field in &right_fields {
            let mut name = field.name().clone();
            let clashes = |name: &String| fields.iter().any(|other| other.name() == name);
            // A new name must not take that of a right column that is still to come, either.
            while clashes(&name)
                || (name != *field.name() && right_fields.iter().any(|other| *other.name() == name))
            {
                name.push_str("_right");
            }
            fields.push(Arc::new(field.as_ref().clone().with_name(name)));
        }
        let padded_rows = <[_; 2]>::from(fields.split_at(left_columns.len()))
            .map(|fields| (resources.batch_bytes() / null_row_bytes(fields).max(1)).max(1));
        Ok(Self {
            join_type,
            padded_rows,
            probe: Side::new(left, left_keys, &key_types, left_columns, false)?,
            build: Side::new(
                right,
                right_keys,
                &key_types,
                right_columns,
                join_type.keeps_unmatched_build(),
            )?,
            schema: Arc::new(Schema::new(fields)),
            resources,
            layout: resources.join_layout(),
        })
    }

    /// What probing a table takes: a decoded batch, its pairs, and the lists that they are made from.
    fn probe_bytes(&self) -> usize {
        2 * self.resources.scratch_bytes()
    }

    /// The least that a chunk of the build side is given: a few blocks, and their index.
    fn least_chunk_bytes(&self) -> usize {
        32 * self.layout.block_bytes()
    }
}

impl Flow {
    /// Joins this flow, the left side, with `right`.
    ///
    /// The result has the left columns, then the right ones, with `_right` added to a name that
    /// clashes. Semi, anti and NOT IN joins give the left columns alone. Keys of different integer
    /// widths, decimal scales, time units or string layouts are compared by value.
    ///
    /// It is a hybrid hash join that builds on `right`. When revoked it writes whole build
    /// partitions, also in mid-probe, and keeps the rest. A partition that does not fit when it is
    /// read back is split again. One that splitting does not shrink, as with one hot key, is joined
    /// in chunks, each against all of its probe rows. The minimum for each driver is an open block
    /// for each partition, 32 blocks for a chunk, and a few batches. In chunks, a left, full, semi,
    /// anti or NOT IN join takes a bit for each probe row besides. The largest row is as the
    /// [crate's docs](crate#memory) say.
    pub fn join(self, right: Flow, join: &Join) -> Result<Flow> {
        self.require_same_plan(&right)?;
        let resources = self.resources();
        let shape = Arc::new(Shape::new(&self.schema, &right.schema, join, resources)?);
        let state = Arc::new(JoinState::new(shape.layout.partitions(), self.drivers()));
        let (schema, layout) = (Arc::clone(&shape.schema), shape.layout);

        right.end(Step::new(
            "hash_join build",
            resources.scratch_bytes(),
            layout.workspace_bytes(),
            {
                let (shape, state, built) = (Arc::clone(&shape), Arc::clone(&state), Latch::new());
                move |context| {
                    build::operator(context, Arc::clone(&shape), Arc::clone(&state), built.guard())
                }
            },
        ));
        // The reader of a chunked build side stays open from one chunk to the next.
        let minimum_bytes = shape.probe_bytes() + shape.least_chunk_bytes() + layout.reader_bytes();
        let workspace_bytes = layout.workspace_bytes() + layout.reader_bytes();
        let latches = [Latch::new(), Latch::new()];
        let probe = Step::new("hash_join probe", minimum_bytes, workspace_bytes, move |context| {
            probe::operator(
                context,
                Arc::clone(&shape),
                Arc::clone(&state),
                latches.each_ref().map(Latch::guard),
            )
        });
        Ok(self.then(schema, probe))
    }
}
