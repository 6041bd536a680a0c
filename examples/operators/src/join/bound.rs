//! A join bound to its input schemas. Its instances share it, and never change it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::prep_null_mask_filter;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use memweir::spill::SpillLayout;

use super::side::{NullKeys, Side};
use super::spec::{Join, JoinSide, JoinType, Predicate};
use crate::error::{OperatorError, Result, column_index, column_indices, unsupported};
use crate::resources::Resources;
use crate::rows::{common_type, make_batch, null_row_bytes, nullable, pick};

pub(super) struct BoundJoin {
    pub(super) join_type: JoinType,
    pub(super) probe: Side,
    pub(super) build: Side,
    pub(super) condition: Option<Condition>,
    /// The left column that must be true for a row to match.
    guard: Option<usize>,
    pub(super) schema: SchemaRef,
    pub(super) resources: Resources,
    pub(super) layout: SpillLayout,
    /// How many rows fill a batch with the NULLs of the probe side, and of the build side.
    pub(super) padded_rows: [usize; 2],
}

/// The residual condition: what a pair must satisfy besides equal keys.
pub(super) struct Condition {
    /// Where each of its columns is among those that its side carries.
    pub(super) columns: Vec<(JoinSide, usize)>,
    schema: SchemaRef,
    predicate: Predicate,
}

impl Condition {
    /// Which pairs meet it, with no NULLs.
    pub(super) fn test(&self, columns: Vec<ArrayRef>, pairs: usize) -> Result<BooleanArray> {
        let met = (self.predicate)(&make_batch(&self.schema, columns, pairs)?)?;
        match met.nulls() {
            _ if met.len() != pairs => Err(OperatorError::InvalidPlan(
                "a join's condition must give a value for each pair",
            )),
            Some(nulls) if nulls.null_count() > 0 => Ok(prep_null_mask_filter(&met)),
            _ => Ok(BooleanArray::new(met.values().clone(), None)),
        }
    }
}

impl BoundJoin {
    pub(super) fn new(
        left: &SchemaRef,
        right: &SchemaRef,
        join: &Join,
        resources: Resources,
    ) -> Result<Self> {
        let join_type = join.join_type;
        let (left_keys, right_keys) =
            (column_indices(left, &join.keys[0])?, column_indices(right, &join.keys[1])?);
        let guard = join.guard.as_ref().map(|name| column_index(left, name)).transpose()?;
        if let Some(guard) = guard.filter(|&at| *left.field(at).data_type() != DataType::Boolean) {
            return Err(unsupported(left.field(guard), "a join's guard"));
        }
        if join_type == JoinType::NotIn {
            if left_keys.len() != 1 {
                return Err(OperatorError::InvalidPlan("a NOT IN join takes one key"));
            } else if join.condition.is_some() || guard.is_some() || join.nulls_match {
                return Err(OperatorError::InvalidPlan("a NOT IN join has its own condition"));
            }
        }
        let pairs = left_keys.iter().zip(&right_keys);
        let key_types: Vec<DataType> = pairs
            .map(|(&l, &r)| common_type(left.field(l), right.field(r)))
            .collect::<Result<_>>()?;

        let outputs = |side: JoinSide, schema: &Schema| match &join.columns {
            _ if !join_type.gives_columns_of(side) => Ok(Vec::new()),
            Some(names) => column_indices(schema, &names[side as usize]),
            None => Ok((0..schema.fields().len()).collect()),
        };
        let mut carried = [outputs(JoinSide::Left, left)?, outputs(JoinSide::Right, right)?];
        let [left_outputs, right_outputs] = carried.each_ref().map(Vec::len);
        let fields = output_fields(
            join_type,
            pick(left.fields(), &carried[0]),
            pick(right.fields(), &carried[1]),
        );
        let padded_rows = <[_; 2]>::from(fields.split_at(left_outputs))
            .map(|fields| (resources.batch_bytes() / null_row_bytes(fields).max(1)).max(1));
        let condition = join.condition.as_ref().map(|(names, predicate)| {
            Condition::new(names, predicate, [left, right], &mut carried)
        });
        let condition = condition.transpose()?;

        let [left_carried, right_carried] = carried;
        let null_keys = |is_kept| match (join.nulls_match, is_kept) {
            (true, _) => NullKeys::Match,
            (false, true) => NullKeys::Kept,
            (false, false) => NullKeys::Dropped,
        };
        let has_flags = join_type.flags_build_matches();
        Ok(Self {
            join_type,
            probe: Side::new(left, left_keys, &key_types, null_keys(false), left_carried, false)?
                .with_output_count(left_outputs),
            build: Side::new(
                right,
                right_keys,
                &key_types,
                null_keys(join_type.keeps_unmatched_build()),
                right_carried,
                has_flags,
            )?
            .with_output_count(right_outputs),
            condition,
            guard,
            schema: Arc::new(Schema::new(fields)),
            resources,
            layout: resources.join_layout(),
            padded_rows,
        })
    }

    /// Which rows of a probe batch pass the guard, if there is one.
    pub(super) fn guarded_rows(&self, batch: &RecordBatch) -> Option<NullBuffer> {
        let guard = batch.column(self.guard?).as_boolean();
        let is_true = guard.nulls().map(|valid| valid.inner() & guard.values());
        Some(NullBuffer::new(is_true.unwrap_or_else(|| guard.values().clone())))
    }

    /// Whether a probe row must visit every build row of its key, and not just find one.
    pub(super) fn visits_pairs(&self) -> bool {
        self.join_type.gives_pairs()
            || self.join_type.flags_build_matches()
            || self.condition.is_some()
    }

    /// What probing a table takes: a decoded batch, its pairs, and the lists that they are made from.
    pub(super) fn probe_bytes(&self) -> usize {
        (2 + usize::from(self.condition.is_some())) * self.resources.scratch_bytes()
    }

    /// The most bytes of rows and index that are one table. One driver indexes it, and revoking it
    /// sends all of the probe side to disk.
    pub(super) fn most_single_bytes(&self) -> usize {
        (self.resources.memory_bytes() / 16).min(16 << 20)
    }

    /// The least that a chunk of the build side is given: a few blocks, and their index.
    pub(super) fn least_chunk_bytes(&self) -> usize {
        32 * self.layout.block_bytes()
    }
}

impl Condition {
    /// Adds the columns that it reads to those that each side carries.
    fn new(
        names: &[(JoinSide, String)],
        predicate: &Predicate,
        inputs: [&SchemaRef; 2],
        carried: &mut [Vec<usize>; 2],
    ) -> Result<Self> {
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        for &(side, ref name) in names {
            let (input, carried) = (inputs[side as usize], &mut carried[side as usize]);
            let column = column_index(input, name)?;
            let position = carried.iter().position(|&known| known == column);
            columns.push((side, position.unwrap_or(carried.len())));
            carried.extend(position.is_none().then_some(column));
            fields.push(input.field(column).clone());
        }
        Ok(Self {
            columns,
            schema: Arc::new(Schema::new(fields)),
            predicate: Arc::clone(predicate),
        })
    }
}

fn output_fields(join_type: JoinType, left: Vec<FieldRef>, right: Vec<FieldRef>) -> Vec<FieldRef> {
    let padded = |fields: Vec<FieldRef>, is_padded: bool| {
        if is_padded { fields.iter().map(nullable).collect() } else { fields }
    };
    let mut fields = padded(left, matches!(join_type, JoinType::Right | JoinType::Full));
    let mut rest = padded(right, matches!(join_type, JoinType::Left | JoinType::Full));
    rest.extend(join_type.has_mark().then(|| Field::new("mark", DataType::Boolean, false).into()));
    for field in &rest {
        let mut name = field.name().clone();
        let clashes = |name: &String| fields.iter().any(|other| other.name() == name);
        // A new name must not take that of a right column that is still to come, either.
        while clashes(&name)
            || (name != *field.name() && rest.iter().any(|other| *other.name() == name))
        {
            name.push_str("_right");
        }
        fields.push(Arc::new(field.as_ref().clone().with_name(name)));
    }
    fields
}
