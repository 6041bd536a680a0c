//! What is known about the states of DataFusion's functions.

use std::any::Any;

use datafusion::arrow::datatypes::DataType;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::AggregateUDF;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::udaf::AggregateFunctionExpr;

/// The name of `function` if it is DataFusion's own. A host may register another under that name.
pub(super) fn built_in_name(function: &AggregateFunctionExpr) -> Option<&str> {
    let type_of = |udf: &AggregateUDF| (&**udf.inner() as &dyn Any).type_id();
    let known = all_default_aggregate_functions();
    let is_built_in = known.iter().any(|known| type_of(known) == type_of(function.fun()));
    is_built_in.then(|| function.fun().name())
}

/// The types of its partial states. A host's function is trusted to have any only if its plan
/// `is_staged`, since DataFusion might otherwise never ask for them.
pub(super) fn state_types(
    function: &AggregateFunctionExpr,
    is_staged: bool,
) -> Option<Vec<DataType>> {
    let fields = function.state_fields().ok();
    let fields = fields.filter(|_| is_staged || built_in_name(function).is_some())?;
    Some(fields.iter().map(|field| field.data_type().clone()).collect())
}

/// Whether the state of a group in `first`, the first stage that the plan has, does not grow with its
/// rows.
pub(crate) fn has_bounded_states(first: &AggregateExec) -> bool {
    let is_staged =
        !matches!(first.mode(), AggregateMode::Single | AggregateMode::SinglePartitioned);
    let has_one_group = first.group_expr().is_true_no_grouping();
    first.aggr_expr().iter().all(|function| has_bounded_state(function, is_staged, has_one_group))
}

pub(crate) fn has_bounded_state(
    function: &AggregateFunctionExpr,
    is_staged: bool,
    has_one_group: bool,
) -> bool {
    let is_fixed = |state: &DataType| {
        state.is_primitive() || matches!(state, DataType::Boolean | DataType::Null)
    };
    match built_in_name(function) {
        // These keep one input value.
        Some("min" | "max" | "first_value" | "last_value" | "any_value") => true,
        // A sketch is bounded, but too large to have one for each row of a batch.
        Some(name) if name.starts_with("approx_") => has_one_group,
        _ => state_types(function, is_staged).is_some_and(|states| states.iter().all(is_fixed)),
    }
}
