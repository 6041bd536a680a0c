//! DataFusion's joins on memweir's: a hybrid hash join, or a nested-loop join if there are no keys.
//!
//! memweir probes with its left side and builds on its right, whichever inputs those are.

mod filter;
mod nodes;
mod null_aware;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{JoinSide, JoinType, Result, not_impl_err};
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use memweir_operators::{self as ours, Flow, SortKey};
use null_aware::NullAware;

use super::dynamic_filter::{DynamicFilterBuilder, Key};
use super::relation::{Evaluated, Relation, Term, distinct};
use super::{ChildColumn, Expr, Inputs, Operation, PushedFilter, list};
use crate::error::to_datafusion;

#[derive(Debug)]
pub(crate) struct Join {
    join_type: JoinType,
    build_side: JoinSide,
    on: Vec<(Expr, Expr)>,
    filter: Option<JoinFilter>,
    /// Where each column of the result comes from.
    outputs: Vec<ColumnIndex>,
    nulls_match: bool,
    /// If the join is null-aware, how many of the first keys are the values that `IN` compares.
    value_keys: Option<usize>,
    /// The join numbers its input rows, and sorts its result into the order that DataFusion's join
    /// gives.
    keeps_order: bool,
    dynamic_filter: Option<Expr>,
    /// The keys that the dynamic filter covers.
    pruning_keys: Vec<usize>,
}

/// The columns that a join's filter reads, and the filter as a predicate on them.
type Condition<'a> = (Vec<(ours::JoinSide, &'a str)>, filter::Predicate);

impl Join {
    pub(crate) fn keeping_order(self, keeps_order: bool) -> Self {
        Self { keeps_order, ..self }
    }

    /// The same join with its table built of the right input, if it can be turned round.
    pub(crate) fn building_on_right(self) -> Self {
        if self.join_type != JoinType::Inner || self.on.is_empty() || self.keeps_order {
            return self;
        }
        Self { build_side: JoinSide::Right, pruning_keys: Vec::new(), ..self }
    }

    /// memweir's type. It has the plainest `NOT IN`, and no other that is null-aware.
    fn translate(&self) -> ours::JoinType {
        let is_not_in = self.value_keys.is_some() && self.on.len() == 1 && self.filter.is_none();
        let is_swapped = self.build_side == JoinSide::Left;
        match if is_swapped { self.join_type.swap() } else { self.join_type } {
            JoinType::Inner => ours::JoinType::Inner,
            JoinType::Left => ours::JoinType::Left,
            JoinType::Right => ours::JoinType::Right,
            JoinType::Full => ours::JoinType::Full,
            JoinType::LeftSemi => ours::JoinType::Semi,
            JoinType::RightSemi => ours::JoinType::RightSemi,
            JoinType::LeftAnti if is_not_in => ours::JoinType::NotIn,
            JoinType::LeftAnti => ours::JoinType::Anti,
            JoinType::RightAnti => ours::JoinType::RightAnti,
            JoinType::LeftMark => ours::JoinType::Mark,
            JoinType::RightMark => ours::JoinType::RightMark,
        }
    }

    fn filter_columns(&self) -> &[ColumnIndex] {
        self.filter.as_ref().map_or(&[], JoinFilter::column_indices)
    }

    fn keys(&self, side: JoinSide) -> impl Iterator<Item = &Expr> {
        self.on.iter().map(move |(left, right)| if side == JoinSide::Left { left } else { right })
    }

    /// Whether a column of row numbers is appended to the output columns of `side`.
    fn is_numbered(&self, side: JoinSide) -> bool {
        self.keeps_order && (side != self.build_side || self.translate().gives_pairs())
    }

    fn input(
        &self,
        inputs: &Inputs<'_>,
        side: JoinSide,
        filters: Vec<PushedFilter>,
    ) -> Result<(Evaluated, Names)> {
        let (input, mut terms) = (inputs.read(child(side), filters)?, Vec::new());
        for key in self.keys(side) {
            terms.push(Term::of(key, input.schema())?.for_equality());
        }
        let [mut outputs, filtered] = [&self.outputs[..], self.filter_columns()].map(|columns| {
            let own = columns.iter().filter(|column| column.side == side);
            own.map(|column| Term::column(column.index, input.schema())).collect::<Vec<_>>()
        });
        outputs.extend(self.is_numbered(side).then(Term::row_numbers));
        let output_count = outputs.len();
        let evaluated = input.evaluate([terms, outputs, filtered].concat());
        let mut keys = evaluated.names();
        let mut outputs = keys.split_off(self.on.len());
        let filtered = outputs.split_off(output_count);
        Ok((evaluated, Names { keys, outputs, filtered }))
    }

    fn dynamic_filter_builder(&self, build: &Evaluated) -> Option<DynamicFilterBuilder> {
        let filter: Arc<dyn Any + Send + Sync> = self.dynamic_filter.clone()?;
        let keys = self
            .pruning_keys
            .iter()
            .map(|&key| Key { probe: Arc::clone(&self.on[key].1), column: build.columns[key] });
        Some(DynamicFilterBuilder::new(filter.downcast().ok()?, keys.collect()))
    }

    fn condition<'a>(&self, probe: &'a Names, build: &'a Names) -> Option<Condition<'a>> {
        let filter = self.filter.as_ref()?;
        let (mut of_probe, mut of_build) = (probe.filtered.iter(), build.filtered.iter());
        let columns = filter.column_indices().iter().filter_map(|column| {
            match column.side == self.build_side {
                true => Some((ours::JoinSide::Right, of_build.next()?.as_str())),
                false => Some((ours::JoinSide::Left, of_probe.next()?.as_str())),
            }
        });
        Some((columns.collect(), filter::compile(filter)))
    }

    /// A join of memweir's with the keys and the filter of this one.
    fn describe(&self, join_type: ours::JoinType, probe: &Names, build: &Names) -> ours::Join {
        let on: Vec<_> = probe.keys.iter().zip(&build.keys).collect();
        let mut join = ours::Join::new(join_type, &on);
        if self.nulls_match {
            join = join.matching_nulls();
        }
        match self.condition(probe, build) {
            Some((columns, test)) => join.provided(&columns, test),
            None => join,
        }
    }

    /// Returns a flow that starts with the distinct outputs of the probe side and then those of the
    /// build side, and ends with any mark. It also returns the names of both sides.
    fn join(&self, inputs: &Inputs<'_>) -> Result<(Flow, [Names; 2])> {
        let (join_type, build_side) = (self.translate(), self.build_side);
        let (build, build_names) = self.input(inputs, build_side, Vec::new())?;
        // The scans under the probe side serve all partitions, so one partition's keys must not
        // prune them.
        let is_per_partition = !inputs.reads_all_partitions(child(build_side));
        let mut build = match self.dynamic_filter_builder(&build).filter(|_| !is_per_partition) {
            Some(filter) => filter.watch(build.flow, inputs.is_exclusive()),
            None => build.flow,
        };
        let (mut of_columns, mut of_computed) = (Vec::new(), Vec::new());
        let may_filter = join_type.ignores_unmatched_left() && !self.nulls_match;
        for (at, key) in self.keys(build_side.negate()).enumerate().filter(|_| may_filter) {
            let filter;
            (build, filter) =
                build.build_runtime_filter(&build_names.keys[at]).map_err(to_datafusion)?;
            match ChildColumn::of(0, key) {
                Some(ChildColumn { column, .. }) => of_columns.push(PushedFilter {
                    column,
                    filter,
                    by_whole_keys: false,
                    is_per_partition,
                }),
                None => of_computed.push((at, filter)),
            }
        }
        let build = inputs.build_side(child(build_side), build);
        let (Evaluated { flow: mut probe, .. }, probe_names) =
            self.input(inputs, build_side.negate(), of_columns)?;
        for (at, filter) in of_computed {
            probe = probe
                .apply_runtime_filter(&probe_names.keys[at], &filter)
                .map_err(to_datafusion)?;
        }
        let join = self
            .describe(join_type, &probe_names, &build_names)
            .keeping(&distinct(&probe_names.outputs).0, &distinct(&build_names.outputs).0);
        Ok((probe.probe(build, &join).map_err(to_datafusion)?, [probe_names, build_names]))
    }

    /// Like [`join`](Self::join), for `IN` with three values.
    fn join_null_aware(
        &self,
        inputs: &Inputs<'_>,
        value_keys: usize,
    ) -> Result<(Flow, [Names; 2])> {
        let (list, list_names) = self.input(inputs, self.build_side, Vec::new())?;
        let list = list.narrowed()?.flow;
        let (probe, probe_names) = self.input(inputs, self.build_side.negate(), Vec::new())?;
        let flow = NullAware { join: self, value_keys, probe: &probe_names, list: &list_names }
            .compile(probe.flow, list, self.translate() == ours::JoinType::Anti);
        Ok((flow.map_err(to_datafusion)?, [probe_names, list_names]))
    }
}

fn child(side: JoinSide) -> usize {
    usize::from(side == JoinSide::Right)
}

/// The names, in one input's flow, of the columns that the join reads, in the join's order.
struct Names {
    keys: Vec<String>,
    outputs: Vec<String>,
    filtered: Vec<String>,
}

impl fmt::Display for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on = list(self.on.iter().map(|(left, right)| format!("({left}, {right})")));
        write!(f, "join_type={:?}", self.join_type)?;
        if !self.on.is_empty() {
            write!(f, ", on={on}")?;
        }
        if let Some(filter) = &self.filter {
            write!(f, ", filter={}", filter.expression())?;
        }
        f.write_str(if self.nulls_match { ", NullsEqual: true" } else { "" })?;
        f.write_str(if self.value_keys.is_some() { ", null_aware" } else { "" })?;
        f.write_str(if self.keeps_order { ", keeps order" } else { "" })
    }
}

impl Operation for Join {
    fn name(&self) -> &'static str {
        if self.on.is_empty() { "MemweirNestedLoopJoinExec" } else { "MemweirHashJoinExec" }
    }

    fn expressions(&self) -> Vec<Expr> {
        let keys = self.on.iter().flat_map(|(left, right)| [left, right]);
        keys.chain(self.filter.as_ref().map(JoinFilter::expression)).cloned().collect()
    }

    fn dynamic_filter(&self) -> Option<Expr> {
        self.dynamic_filter.clone()
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        let ColumnIndex { side, index } = self.outputs[column];
        let is_padded = match self.join_type {
            JoinType::Left => side == JoinSide::Right,
            JoinType::Right => side == JoinSide::Left,
            other => other == JoinType::Full,
        };
        if side == JoinSide::None || is_padded {
            return Vec::new();
        }
        // If every result row is a match, a filter on a key also applies to the other side's key.
        let is_matched =
            matches!(self.join_type, JoinType::Inner | JoinType::LeftSemi | JoinType::RightSemi);
        let is_column = |key| ChildColumn::of(0, key).is_some_and(|key| key.column == index);
        let pairs = self.keys(side).zip(self.keys(side.negate()));
        let other_keys = pairs.filter(|(own, _)| is_matched && is_column(own));
        let other_keys =
            other_keys.filter_map(|(_, other)| ChildColumn::of(child(side.negate()), other));
        other_keys.chain([ChildColumn { child: child(side), column: index }]).collect()
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let build_side = self.build_side;
        let (mut flow, [probe, build]) = match self.value_keys {
            Some(_) if self.nulls_match => return not_impl_err!("IN cannot match NULLs"),
            Some(value_keys) if self.translate() != ours::JoinType::NotIn => {
                self.join_null_aware(inputs, value_keys)?
            }
            _ => self.join(inputs)?,
        };
        let (probe_kept, probe_places) = distinct(&probe.outputs);
        let (build_kept, build_places) = distinct(&build.outputs);
        if self.keeps_order {
            let ends = [
                (build_side.negate(), probe_kept.len()),
                (build_side, probe_kept.len() + build_kept.len()),
            ];
            let numbers = ends.into_iter().filter(|&(side, _)| self.is_numbered(side));
            let order =
                numbers.map(|(_, end)| SortKey::ascending(flow.schema().field(end - 1).name()));
            let order: Vec<_> = order.collect();
            flow = flow.sort(&order).map_err(to_datafusion)?;
        }

        let (mut of_probe, mut of_build) = (probe_places.into_iter(), build_places.into_iter());
        let columns = self.outputs.iter().filter_map(|column| match column.side {
            JoinSide::None => Some(flow.schema().fields().len() - 1),
            side if side == build_side => Some(probe_kept.len() + of_build.next()?),
            _ => of_probe.next(),
        });
        let columns = columns.collect();
        Ok(Relation::new(flow, schema, columns))
    }
}
