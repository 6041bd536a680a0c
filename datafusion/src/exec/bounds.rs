//! Which keys of a join or a top-K may bound the scans below it, with no row lost to pruning.

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::expressions::{CastExpr, Column};

use super::Expr;
use crate::Node;
use crate::version::may_confuse_columns;

/// Whether the dynamic `filter`, which was pushed into `input`, may have bounds of `key`.
pub(super) fn may_bound(filter: &Expr, key: &Expr, input: &Node) -> bool {
    let Some(place) = filter.children().into_iter().position(|child| child == key) else {
        return false;
    };
    key.data_type(&input.schema()).is_ok_and(|key| has_bounds(&key))
        && !may_confuse_columns(input)
        && input.exists(|node| is_changed_in_scan(filter, place, node)).is_ok_and(|is_so| !is_so)
}

/// A flow has floats and intervals encoded and dictionaries expanded, and Parquet's statistics leave
/// NaNs out.
fn has_bounds(key: &DataType) -> bool {
    let is_time = key.is_temporal() && !matches!(key, DataType::Interval(_));
    let is_number = key.is_integer() || key.is_decimal() || *key == DataType::Boolean;
    is_number || is_time || key.is_string() || key.is_binary()
}

/// Whether `node` is a scan in whose copy of `filter` the key at `place` has no column's values.
/// Projections on the way put their expressions in its place, and pruning takes it that any cast among
/// them keeps the order and can be undone.
fn is_changed_in_scan(filter: &Expr, place: usize, node: &Node) -> Result<bool> {
    if !node.children().is_empty() {
        return Ok(false);
    }
    let source = node.downcast_ref::<DataSourceExec>().map(DataSourceExec::data_source);
    let files = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
    let table = files.map(|files| &**files.file_source.table_schema().table_schema());
    let is_changed = |copy: &Expr| {
        copy.expression_id() == filter.expression_id()
            && !copy.children().get(place).is_some_and(|key| has_values_of_column(key, table))
    };
    let mut found = false;
    node.apply_expressions(&mut |root| {
        found |= root.exists(|part| Ok(is_changed(part)))?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

/// A column, or a cast of one of `table`'s columns that rounds nothing.
fn has_values_of_column(key: &Expr, table: Option<&Schema>) -> bool {
    let Some(cast) = key.downcast_ref::<CastExpr>() else { return key.is::<Column>() };
    let column = cast.expr().downcast_ref::<Column>().zip(table);
    let field = column.and_then(|(column, table)| table.field_with_name(column.name()).ok());
    field.is_some_and(|field| {
        let (from, to) = (field.data_type(), cast.cast_type());
        let keeps_digits = scale(from).zip(scale(to)).is_some_and(|(from, to)| from <= to);
        keeps_digits || from.is_string() && to.is_string()
    })
}

/// The decimal places of an exact number.
fn scale(number: &DataType) -> Option<i8> {
    use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
    match *number {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Some(scale)
        }
        _ => number.is_integer().then_some(0),
    }
}
