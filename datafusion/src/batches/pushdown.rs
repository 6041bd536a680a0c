//! Keeps expressions that may multiply a batch out of file scans, where nothing could slice their
//! input. A file source cannot give an expression back, so the rules that push them are wrapped.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::expressions::{Column, LambdaExpr};
use datafusion::physical_plan::projection::{ProjectionExec, remove_unnecessary_projections};
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};

use super::evaluate::expressions;
use super::node::SizedExec;
use crate::Node;
use crate::exec::stateless::expansion::{is_extracted, may_expand};

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// Wraps `rule` if it is one that pushes expressions into scans.
pub(crate) fn restrain_pushdown(rule: &mut Rule) {
    let run = match rule.name() {
        _ if (&**rule as &dyn Any).is::<Restrained>() => return,
        "ProjectionPushdown" => push_projections,
        #[cfg(feature = "parquet")]
        "FilterPushdown" | "FilterPushdown(Post)" => row_filters::push_filters,
        _ => return,
    };
    *rule = Arc::new(Restrained { rule: Arc::clone(rule), run });
}

#[derive(Debug)]
struct Restrained {
    rule: Rule,
    run: fn(&Rule, Node, &ConfigOptions) -> Result<Node>,
}

impl PhysicalOptimizerRule for Restrained {
    fn optimize(&self, plan: Node, options: &ConfigOptions) -> Result<Node> {
        (self.run)(&self.rule, plan, options)
    }

    fn name(&self) -> &str {
        self.rule.name()
    }

    fn schema_check(&self) -> bool {
        self.rule.schema_check()
    }
}

fn is_file_scan(node: &Node) -> bool {
    node.downcast_ref::<DataSourceExec>()
        .is_some_and(|scan| scan.data_source().downcast_ref::<FileScanConfig>().is_some())
}

fn expands(node: &Node) -> bool {
    expressions(node).is_some_and(|exprs| may_expand(&exprs, &node.children()[0].schema()))
}

/// Lets `rule` push projections as far as the file scans, and takes the last step itself.
fn push_projections(rule: &Rule, plan: Node, options: &ConfigOptions) -> Result<Node> {
    let shielded = plan.transform_up(|node| match is_file_scan(&node) {
        true => Ok(Transformed::yes(SizedExec::around(node, |_| None))),
        false => Ok(Transformed::no(node)),
    });
    let pushed = rule.optimize(shielded?.data, options)?.transform_up(|node| {
        if let Some(shield) = SizedExec::of(&node).filter(|_| is_file_scan(&node)) {
            return Ok(Transformed::yes(Arc::clone(&shield.node)));
        }
        match node.downcast_ref::<ProjectionExec>().filter(|it| is_file_scan(it.input())) {
            Some(projection) if expands(&node) => push_leaves(projection).map(Transformed::yes),
            Some(_) => remove_unnecessary_projections(node),
            None => Ok(Transformed::no(node)),
        }
    });
    Ok(pushed?.data)
}

/// `projection` over a scan that gives only the columns and fields that it reads.
fn push_leaves(projection: &ProjectionExec) -> Result<Node> {
    let mut leaves: Vec<(Arc<dyn PhysicalExpr>, String)> = Vec::new();
    // A lambda's variables are numbered after the input's columns, so those must not become more.
    let is_lambda = |part: &Arc<dyn PhysicalExpr>| Ok(part.is::<LambdaExpr>());
    let has_lambda = projection.expr().iter().any(|it| it.expr.exists(is_lambda).unwrap_or(true));
    let above = projection.projection_expr().clone().try_map_exprs(|expr| {
        let rewritten = expr.transform_down(|part| {
            if !is_extracted(&part) || has_lambda && !part.is::<Column>() {
                return Ok(Transformed::no(part));
            }
            let at = leaves.iter().position(|(leaf, _)| leaf.eq(&part)).unwrap_or_else(|| {
                let name = part.downcast_ref::<Column>().map(|column| column.name().to_owned());
                leaves.push((Arc::clone(&part), name.unwrap_or_else(|| part.to_string())));
                leaves.len() - 1
            });
            let column = Arc::new(Column::new(&leaves[at].1, at));
            Ok(Transformed::new(column as _, true, TreeNodeRecursion::Jump))
        });
        Ok(rewritten?.data)
    })?;
    let below = ProjectionExec::try_new(leaves, Arc::clone(projection.input()))?;
    let scan = remove_unnecessary_projections(Arc::new(below))?.data;
    let (exprs, schema) = (above.iter().cloned(), projection.schema());
    Ok(Arc::new(ProjectionExec::try_new_with_schema_metadata(exprs, scan, &schema)?))
}

#[cfg(feature = "parquet")]
mod row_filters {
    use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
    use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
    use datafusion::physical_plan::filter::FilterExec;

    use super::*;

    /// With `pushdown_filters`, a Parquet scan evaluates predicates itself. That is turned off below
    /// a predicate that may expand, so the filter stays, and the scan only prunes by it.
    pub(super) fn push_filters(rule: &Rule, plan: Node, options: &ConfigOptions) -> Result<Node> {
        let is_on = options.execution.parquet.pushdown_filters;
        let plan = set_on_scans(plan, is_on, Above::Nothing)?;
        if !is_on {
            return rule.optimize(plan, options);
        }
        let mut options = options.clone();
        options.execution.parquet.pushdown_filters = false;
        rule.optimize(plan, &options)
    }

    #[derive(Clone, Copy, PartialEq)]
    enum Above {
        Nothing,
        Filter,
        ExpandingFilter,
    }

    /// Moves the session's setting, `is_on`, into each scan.
    fn set_on_scans(node: Node, is_on: bool, above: Above) -> Result<Node> {
        if let Some(scan) = node.downcast_ref::<DataSourceExec>()
            && let Some((files, source)) = scan.downcast_to_file_source::<ParquetSource>()
        {
            let was_on = source.table_parquet_options().global.pushdown_filters;
            let is_on = match above {
                // A table may rely on a predicate that it has given to the scan.
                Above::ExpandingFilter => was_on && source.filter().is_some(),
                _ => was_on || is_on,
            };
            if is_on == was_on {
                return Ok(node);
            }
            let mut files = files.clone();
            files.file_source = Arc::new(source.clone().with_pushdown_filters(is_on));
            return Ok(Arc::new(scan.clone().with_data_source(Arc::new(files))));
        }
        // A predicate that is pushed through a projection takes in its expressions.
        let is_in_predicate =
            node.is::<FilterExec>() || above == Above::Filter && node.is::<ProjectionExec>();
        let above = match above {
            Above::Nothing | Above::Filter if is_in_predicate && expands(&node) => {
                Above::ExpandingFilter
            }
            Above::Nothing if is_in_predicate => Above::Filter,
            above => above,
        };
        let children = node.children().into_iter();
        let children = children.map(|child| set_on_scans(Arc::clone(child), is_on, above));
        replace_children_if_necessary(Arc::clone(&node), children.collect::<Result<_>>()?)
    }
}
