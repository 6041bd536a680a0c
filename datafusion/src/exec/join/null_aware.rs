//! SQL's three-valued `IN`, as mark joins.
//!
//! The first keys of such a join are the values that `IN` compares. The others, and the filter, say
//! which rows of the list are in the *scope* of a probe row. `IN` is true if a row in scope has the
//! same values. Otherwise it is NULL if one differs in no value, which takes a NULL on either side.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{and_kleene, not, nullif};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::arrow::error::ArrowError;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr_common::datum::apply_cmp;
use memweir_operators::{self as ours, Flow, JoinSide, JoinType, OperatorError};

use super::{Join, Names};
use crate::error::to_arrow;
use crate::exec::relation::distinct;

/// The value of `IN` so far. The names of other columns have an `@`.
const VERDICT: &str = "in";
const GUARD: &str = "is open";

type Result<T, E = OperatorError> = std::result::Result<T, E>;

pub(super) struct NullAware<'a> {
    pub(super) join: &'a Join,
    pub(super) value_keys: usize,
    pub(super) probe: &'a Names,
    pub(super) list: &'a Names,
}

impl NullAware<'_> {
    /// The probe side's distinct outputs, any other columns, and last the value of `IN`. An anti join
    /// keeps the rows where that is false.
    pub(super) fn compile(&self, probe: Flow, list: Flow, is_anti: bool) -> Result<Flow> {
        let marked = match self.probe.keys.len() == 1 && self.join.filter.is_none() {
            true => self.uncorrelated(probe, list)?,
            false => self.correlated(probe, list)?,
        };
        let is_false =
            |batch: &RecordBatch| not(batch.column(batch.num_columns() - 1).as_boolean());
        Ok(if is_anti { marked.filter(is_false) } else { marked })
    }

    /// With one value and the whole list in scope, two facts about the list decide where `IN` is NULL.
    fn uncorrelated(&self, probe: Flow, list: Flow) -> Result<Flow> {
        let (facts, value) = (Arc::new([false; 2].map(AtomicBool::new)), self.list.keys[0].clone());
        let found = Arc::clone(&facts);
        let list = list.inspect("NULLs in the list", move |batch| {
            let [has_rows, has_null] = &*found;
            if let Some(values) = batch.and_then(|batch| batch.column_by_name(&value)) {
                has_rows.fetch_or(!values.is_empty(), Relaxed);
                has_null.fetch_or(values.logical_null_count() > 0, Relaxed);
            }
            Ok(())
        });
        let (marked, values) = (self.mark_equal(probe, list)?, self.values(self.probe));
        Ok(self.with_last_columns(marked, &[VERDICT], move |batch, marks| {
            let [has_rows, has_null] = facts.each_ref().map(|fact| fact.load(Relaxed));
            let is_unmatched = !marks[0].as_boolean().values();
            let is_unknown = match (has_rows, has_null) {
                (false, _) => return Ok(marks.to_vec()),
                (true, false) => &is_unmatched & &has_null_in(batch, &values),
                (true, true) => is_unmatched,
            };
            Ok(vec![nullif(&marks[0], &is_unknown.into())?])
        }))
    }

    /// Unmatched rows meet the list again: those with a NULL meet all of it, and the others its rows
    /// with a NULL. A guard keeps the rest out of each join, so without NULLs neither makes a pair.
    fn correlated(&self, probe: Flow, list: Flow) -> Result<Flow> {
        let [list, with_nulls, whole] = list.share()?;
        let values = self.values(self.list);
        let with_nulls = with_nulls.filter(move |batch| Ok(has_null_in(batch, &values).into()));
        let mut flow = self.mark_equal(probe, list)?;
        for (list, is_for_nulls) in [(with_nulls, false), (whole, true)] {
            let values = self.values(self.probe);
            flow = self.with_last_columns(flow, &[VERDICT, GUARD], move |batch, marks| {
                let (verdicts, has_null) = (verdicts(marks)?, has_null_in(batch, &values));
                let is_due = if is_for_nulls { has_null } else { !&has_null };
                let guard = and_kleene(&not(verdicts.as_boolean())?, &is_due.into())?;
                Ok(vec![verdicts, Arc::new(guard)])
            });
            flow = flow.join(list, &self.mark_unknown())?;
        }
        Ok(self.with_last_columns(flow, &[VERDICT], |_, marks| Ok(vec![verdicts(marks)?])))
    }

    fn mark_equal(&self, probe: Flow, list: Flow) -> Result<Flow> {
        let join = self.join.describe(JoinType::Mark, self.probe, self.list);
        probe.join(list, &join.keeping(&distinct(&self.carried()).0, &[]))
    }

    /// Marks the guarded rows that have a row in scope from which they differ in no value.
    fn mark_unknown(&self) -> ours::Join {
        let Self { join, value_keys, probe, list } = *self;
        let pairs: Vec<_> = probe.keys.iter().zip(&list.keys).collect();
        let (values, scope) = pairs.split_at(value_keys);
        // A single value has a NULL in each of these pairs, so it differs in none.
        let values = if value_keys > 1 { values } else { &[] };
        let carried = [self.carried(), vec![VERDICT.to_owned()]].concat();
        let marking = ours::Join::new(JoinType::Mark, scope);
        let marking = marking.keeping(&distinct(&carried).0, &[]).guarded_by(GUARD);
        let (mut columns, filter) = join.condition(probe, list).unzip();
        if filter.is_none() && values.is_empty() {
            return marking;
        }
        let columns = columns.get_or_insert_default();
        let first_value = columns.len();
        for (probe, list) in values {
            columns.extend([(JoinSide::Left, probe.as_str()), (JoinSide::Right, list.as_str())]);
        }
        marking.provided(columns, move |pairs| {
            let mut is_met = match &filter {
                Some(filter) => filter(pairs)?,
                None => BooleanBuffer::new_set(pairs.num_rows()).into(),
            };
            for [probe, list] in pairs.columns()[first_value..].as_chunks().0 {
                is_met = and_kleene(&is_met, &may_equal(probe, list)?)?;
            }
            Ok(is_met)
        })
    }

    /// The probe columns that pass through all the joins.
    fn carried(&self) -> Vec<String> {
        [&self.probe.outputs[..], &self.probe.keys, &self.probe.filtered].concat()
    }

    fn values(&self, side: &Names) -> Vec<String> {
        side.keys[..self.value_keys].to_vec()
    }

    /// Replaces the columns after the carried ones by the booleans that `compute` makes of them.
    fn with_last_columns(
        &self,
        flow: Flow,
        names: &[&str],
        compute: impl Fn(&RecordBatch, &[ArrayRef]) -> Result<Vec<ArrayRef>, ArrowError>
        + Send
        + Sync
        + 'static,
    ) -> Flow {
        let width = distinct(&self.carried()).0.len();
        let mut fields = flow.schema().fields()[..width].to_vec();
        fields.extend(names.iter().map(|&name| Field::new(name, DataType::Boolean, true).into()));
        flow.map("three-valued IN", fields, move |batch| {
            let (carried, marks) = batch.columns().split_at(width);
            Ok([carried, &compute(batch, marks)?].concat())
        })
    }
}

/// The first of `marks`, but NULL where a later one is set.
fn verdicts(marks: &[ArrayRef]) -> Result<ArrayRef, ArrowError> {
    let unknown_at = |known: ArrayRef, mark: &ArrayRef| nullif(&known, mark.as_boolean());
    marks[1..].iter().try_fold(Arc::clone(&marks[0]), unknown_at)
}

fn has_null_in(batch: &RecordBatch, columns: &[String]) -> BooleanBuffer {
    let nulls = columns.iter().filter_map(|name| batch.column_by_name(name)?.logical_nulls());
    nulls.fold(BooleanBuffer::new_unset(batch.num_rows()), |any, valid| &any | &!valid.inner())
}

/// True where the values are equal, or either is NULL.
fn may_equal(left: &ArrayRef, right: &ArrayRef) -> Result<BooleanArray, ArrowError> {
    let [left_values, right_values] = [left, right].map(|it| ColumnarValue::Array(Arc::clone(it)));
    let equal = apply_cmp(Operator::Eq, &left_values, &right_values);
    let equal = equal.and_then(|equal| equal.into_array(left.len())).map_err(to_arrow)?;
    let (equal, valid) = (equal.as_boolean().values(), equal.nulls());
    Ok(valid.map_or_else(|| equal.clone(), |valid| equal | &!valid.inner()).into())
}
