//! `HashJoinExec` on memweir's hybrid hash join.
//!
//! DataFusion builds on its left input, and memweir on its right.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use memweir_operators::{self as ours, Join, SortKey};

use super::dynamic_filter::{DynamicFilterBuilder, Key};
use super::relation::{ColumnMap, Evaluated, Relation, Term, distinct};
use super::stateless::predicate;
use super::{ChildColumn, Expr, Inputs, Operation, PushedFilter, list};
use crate::error::to_datafusion;

#[derive(Debug)]
pub(crate) struct HashJoin {
    join_type: JoinType,
    on: Vec<(Expr, Expr)>,
    filter: Option<JoinFilter>,
    /// Where each column of the result comes from.
    outputs: Vec<ColumnIndex>,
    nulls_match: bool,
    is_not_in: bool,
    /// The join numbers its input rows, and sorts its result into the order that DataFusion's join
    /// gives.
    keeps_order: bool,
    dynamic_filter: Option<Expr>,
    /// The keys that the dynamic filter covers.
    pruning_keys: Vec<usize>,
}

impl HashJoin {
    /// Whether the host has already built the hash table of `node`. DataFusion shows that only by
    /// refusing to replace its build side.
    pub(crate) fn is_prepared(node: &HashJoinExec) -> bool {
        let other = Arc::new(EmptyExec::new(node.left.schema()));
        node.builder().with_new_children(vec![other, Arc::clone(&node.right)]).is_err()
    }

    /// `None` if memweir has no such join.
    pub(crate) fn of(node: &HashJoinExec, keeps_order: bool) -> Option<Self> {
        let nulls_match = node.null_equality == NullEquality::NullEqualsNull;
        let is_plain_not_in = matches!(node.join_type, JoinType::LeftAnti | JoinType::RightAnti)
            && node.on.len() == 1
            && node.filter.is_none()
            && !nulls_match;
        if node.null_aware && !is_plain_not_in {
            return None;
        }
        let (_, all) =
            build_join_schema(&node.left.schema(), &node.right.schema(), &node.join_type);
        // Null-equal joins and `NOT IN` need probe rows whose keys the build side lacks.
        let may_prune = !nulls_match && !node.null_aware;
        // The build side's flow has floats encoded and dictionaries expanded, so their bounds would
        // have the wrong type.
        let has_bounds = |key: &Expr| {
            key.data_type(&node.right.schema()).is_ok_and(|key| {
                key.is_integer() || key.is_decimal() || key.is_string() || key.is_temporal()
            })
        };
        let pruning_keys =
            (0..node.on.len()).filter(|&key| may_prune && has_bounds(&node.on[key].1));
        Some(Self {
            pruning_keys: pruning_keys.collect(),
            join_type: node.join_type,
            on: node.on.clone(),
            filter: node.filter.clone(),
            outputs: match &node.projection {
                Some(kept) => kept.iter().map(|&column| all[column].clone()).collect(),
                None => all,
            },
            nulls_match,
            is_not_in: node.null_aware,
            keeps_order,
            dynamic_filter: node.dynamic_expressions_produced().pop(),
        })
    }

    /// memweir's type, and which of DataFusion's inputs it builds on.
    fn translate(&self) -> (ours::JoinType, JoinSide) {
        let join_type = match self.join_type {
            // memweir's NOT IN builds on the list.
            JoinType::LeftAnti if self.is_not_in => {
                return (ours::JoinType::NotIn, JoinSide::Right);
            }
            JoinType::RightAnti if self.is_not_in => ours::JoinType::NotIn,
            JoinType::Inner => ours::JoinType::Inner,
            JoinType::Left => ours::JoinType::Right,
            JoinType::Right => ours::JoinType::Left,
            JoinType::Full => ours::JoinType::Full,
            JoinType::LeftSemi => ours::JoinType::RightSemi,
            JoinType::RightSemi => ours::JoinType::Semi,
            JoinType::LeftAnti => ours::JoinType::RightAnti,
            JoinType::RightAnti => ours::JoinType::Anti,
            JoinType::LeftMark => ours::JoinType::RightMark,
            JoinType::RightMark => ours::JoinType::Mark,
        };
        (join_type, JoinSide::Left)
    }

    fn filter_columns(&self) -> &[ColumnIndex] {
        self.filter.as_ref().map_or(&[], JoinFilter::column_indices)
    }

    fn keys(&self, side: JoinSide) -> impl Iterator<Item = &Expr> {
        self.on.iter().map(move |(left, right)| if side == JoinSide::Left { left } else { right })
    }

    /// Whether a column of row numbers is appended to the output columns of `side`.
    fn is_numbered(&self, side: JoinSide) -> bool {
        let pairs_rows = matches!(self.join_type, JoinType::Inner | JoinType::Right);
        self.keeps_order && (side == JoinSide::Right || pairs_rows)
    }

    fn input(
        &self,
        inputs: &Inputs<'_>,
        side: JoinSide,
        filters: Vec<PushedFilter>,
    ) -> Result<(Evaluated, Names)> {
        let (input, mut terms) = (inputs.read(child(side), filters)?, Vec::new());
        for key in self.keys(side) {
            terms.push(Term::of(key, input.schema())?.for_equality()?);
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

impl fmt::Display for HashJoin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on = list(self.on.iter().map(|(left, right)| format!("({left}, {right})")));
        write!(f, "join_type={:?}, on={on}", self.join_type)?;
        if let Some(filter) = &self.filter {
            write!(f, ", filter={}", filter.expression())?;
        }
        f.write_str(if self.nulls_match { ", NullsEqual: true" } else { "" })?;
        f.write_str(if self.is_not_in { ", null_aware" } else { "" })?;
        f.write_str(if self.keeps_order { ", keeps order" } else { "" })
    }
}

impl Operation for HashJoin {
    fn name(&self) -> &'static str {
        "MemweirHashJoinExec"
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
        let (join_type, build_side) = self.translate();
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
        let build = build.build_side();
        let (Evaluated { flow: mut probe, .. }, probe_names) =
            self.input(inputs, build_side.negate(), of_columns)?;
        for (at, filter) in of_computed {
            probe = probe
                .apply_runtime_filter(&probe_names.keys[at], &filter)
                .map_err(to_datafusion)?;
        }

        let on: Vec<_> = probe_names.keys.iter().zip(&build_names.keys).collect();
        let (probe_kept, probe_places) = distinct(&probe_names.outputs);
        let (build_kept, build_places) = distinct(&build_names.outputs);
        let mut join = Join::new(join_type, &on).keeping(&probe_kept, &build_kept);
        if self.nulls_match {
            join = join.matching_nulls();
        }
        if let Some(filter) = &self.filter {
            let (mut of_probe, mut of_build) =
                (probe_names.filtered.iter(), build_names.filtered.iter());
            let columns = filter.column_indices().iter().filter_map(|column| {
                match column.side == build_side {
                    true => Some((ours::JoinSide::Right, of_build.next()?.as_str())),
                    false => Some((ours::JoinSide::Left, of_probe.next()?.as_str())),
                }
            });
            let test = predicate(filter.expression(), ColumnMap::of_all(filter.schema()));
            join = join.provided(&columns.collect::<Vec<_>>(), test);
        }
        // The flow has the probe side's columns, the build side's, and the mark.
        let mut flow = probe.probe(build, &join).map_err(to_datafusion)?;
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
            JoinSide::None => Some(probe_kept.len() + build_kept.len()),
            side if side == build_side => Some(probe_kept.len() + of_build.next()?),
            _ => of_probe.next(),
        });
        Relation::new(flow, schema, columns.collect())
    }
}
