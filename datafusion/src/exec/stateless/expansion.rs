//! Which expressions may take many times the bytes of their input, and what is known of that ahead.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::length::length;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{ColumnarValue, Operator, Volatility, create_udf};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, LambdaExpr, Literal, lit};
use memweir_operators::batches::{KnownBytes, range_bytes};

use crate::exec::Expr;

/// A batch of the usual 8,192 rows takes 1 MiB at this width.
const NARROW_ROW_BYTES: usize = 128;

/// Built-in functions whose result is as long as an integer argument says.
const REPEATERS: [&str; 7] =
    ["repeat", "lpad", "rpad", "array_repeat", "array_resize", "range", "generate_series"];

/// What an element of a resized list is taken to need.
const ELEMENT_BYTES: f64 = size_of::<u128>() as f64;

pub(crate) fn fixed_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Boolean | DataType::Null => Some(1),
        other => other.primitive_width(),
    }
}

/// Whether a count of rows bounds the bytes of a batch.
pub(crate) fn is_narrow(schema: &Schema) -> bool {
    let widths = schema.fields().iter().map(|field| fixed_width(field.data_type()));
    widths.sum::<Option<usize>>().is_some_and(|bytes| bytes <= NARROW_ROW_BYTES)
}

/// Whether any part of `exprs` builds values of no fixed width, or together they make a wide row.
pub(crate) fn may_expand(exprs: &[Expr], input: &Schema) -> bool {
    let computed = exprs.iter().filter(|expr| !is_extracted(expr));
    computed.clone().count() > NARROW_ROW_BYTES / size_of::<u64>()
        || computed.into_iter().any(|expr| builds_long_values(expr, input))
}

/// Whether `expr` only picks what a scan can give: a column, a field of one, or a row's origin.
pub(crate) fn is_extracted(expr: &Expr) -> bool {
    expr.placement().should_push_to_leaves()
}

fn builds_long_values(expr: &Expr, input: &Schema) -> bool {
    let walk = expr.apply(|part| {
        let is_long = match part.downcast_ref::<Literal>() {
            Some(literal) => long_literal_bytes(literal).is_some(),
            None if is_extracted(part) => return Ok(TreeNodeRecursion::Jump),
            None => has_variable_width(part, input),
        };
        Ok(if is_long { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    !matches!(walk, Ok(TreeNodeRecursion::Continue))
}

fn has_variable_width(expr: &Expr, input: &Schema) -> bool {
    match expr.downcast_ref::<BinaryExpr>() {
        // Asking for the type of each link in a long chain would take quadratic time.
        Some(binary) => *binary.op() == Operator::StringConcat,
        None => !expr.data_type(input).is_ok_and(|data_type| fixed_width(&data_type).is_some()),
    }
}

fn long_literal_bytes(literal: &Literal) -> Option<usize> {
    let value = Some(literal.value()).filter(|value| fixed_width(&value.data_type()).is_none())?;
    Some(range_bytes(&value.to_array().ok()?, 0..1)).filter(|&bytes| bytes > NARROW_ROW_BYTES)
}

/// The bytes for each row that `exprs` ask for by long constants and by the arguments of
/// [`REPEATERS`]. Those arguments are evaluated once more for this, unless they are volatile.
pub(crate) fn known_bytes(exprs: &[Expr], input: &Schema) -> Option<KnownBytes> {
    let total = sum(exprs.iter().filter_map(|expr| bytes_under(expr, true, input)))?;
    // An error is left to the evaluation itself, which may not reach the row that has it.
    Some(Arc::new(move |batch: &RecordBatch| {
        let bytes = total.evaluate(batch).ok()?.into_array(batch.num_rows()).ok()?;
        // Each function reports a size that no allocation can have in its own words.
        let possible = |&bytes: &f64| if bytes < isize::MAX as f64 { bytes as usize } else { 0 };
        Some(bytes.as_primitive_opt::<Float64Type>()?.values().iter().map(possible).collect())
    }))
}

fn sum(terms: impl Iterator<Item = Expr>) -> Option<Expr> {
    terms.reduce(|left, right| Arc::new(BinaryExpr::new(left, Operator::Plus, right)))
}

/// An expression for the known bytes of `expr` and its parts. It is a `Float64`, and never NULL.
/// With `is_copied`, a constant is copied for each row.
fn bytes_under(expr: &Expr, is_copied: bool, input: &Schema) -> Option<Expr> {
    if let Some(literal) = expr.downcast_ref::<Literal>() {
        return long_literal_bytes(literal).filter(|_| is_copied).map(|bytes| lit(bytes as f64));
    }
    if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        return bytes_of_branch(case, input);
    }
    if expr.is::<LambdaExpr>() {
        return None;
    }
    let copies = has_variable_width(expr, input);
    let parts = expr.children().into_iter().filter_map(|part| bytes_under(part, copies, input));
    sum(parts.chain(result_bytes(expr, input)))
}

/// The same `CASE` over the bytes of its branches, since a row pays only for the one that it takes.
fn bytes_of_branch(case: &CaseExpr, input: &Schema) -> Option<Expr> {
    let (conditions, results): (Vec<_>, Vec<_>) = case.when_then_expr().iter().cloned().unzip();
    let bytes = results.iter().chain(case.else_expr()).map(|then| bytes_under(then, true, input));
    let bytes: Vec<_> = bytes.collect();
    if bytes.iter().all(Option::is_none) || !conditions.iter().chain(case.expr()).all(is_repeatable)
    {
        return sum(conditions.iter().filter_map(|when| bytes_under(when, false, input)).take(1));
    }
    let mut bytes = bytes.into_iter().chain([None]).map(|bytes| bytes.unwrap_or_else(|| lit(0.0)));
    let branches = conditions.into_iter().zip(&mut bytes).collect();
    Some(Arc::new(CaseExpr::try_new(case.expr().cloned(), branches, bytes.next()).ok()?))
}

fn as_repeater(expr: &Expr) -> Option<&ScalarFunctionExpr> {
    expr.downcast_ref::<ScalarFunctionExpr>().filter(|call| REPEATERS.contains(&call.name()))
}

/// Whether `expr` may be evaluated ahead, on rows that have not been cut for it yet.
fn is_repeatable(expr: &Expr) -> bool {
    matches!(
        expr.exists(|part| Ok(part.is_volatile_node() || as_repeater(part).is_some())),
        Ok(false)
    )
}

/// The bytes of the result of `expr`, if it is a call of one of [`REPEATERS`].
fn result_bytes(expr: &Expr, input: &Schema) -> Option<Expr> {
    let call = as_repeater(expr)?;
    let unit_of = |value: &Expr| match is_repeatable(value) {
        true => function(std::slice::from_ref(value), value_bytes),
        false => result_bytes(value, input).unwrap_or_else(|| lit(1.0)),
    };
    let (unit, counts) = match (call.name(), call.args()) {
        ("range" | "generate_series", bounds) => (lit(size_of::<i64>() as f64), bounds),
        ("repeat" | "array_repeat", [value, count]) => {
            (unit_of(value), std::slice::from_ref(count))
        }
        ("array_resize", [_, count, ..]) => {
            let count = std::slice::from_ref(count);
            match call.return_type() {
                DataType::List(_) => (function(count, resized_element_bytes), count),
                _ => (lit(ELEMENT_BYTES), count),
            }
        }
        (_, [_, count, ..]) => (lit(1.0), std::slice::from_ref(count)),
        _ => return None,
    };
    let is_count = |count: &Expr| {
        is_repeatable(count) && count.data_type(input).is_ok_and(|count| count.is_integer())
    };
    let count = counts.iter().all(is_count).then(|| function(counts, element_counts))?;
    Some(Arc::new(BinaryExpr::new(unit, Operator::Multiply, count)))
}

fn function(arguments: &[Expr], body: fn(&[ArrayRef]) -> Result<Float64Array>) -> Expr {
    let body = Arc::new(move |arguments: &[ColumnarValue]| {
        Ok(ColumnarValue::Array(Arc::new(body(&ColumnarValue::values_to_arrays(arguments)?)?)))
    });
    let function = create_udf("bytes", Vec::new(), DataType::Float64, Volatility::Immutable, body);
    let field = Arc::new(Field::new("bytes", DataType::Float64, false));
    let (function, arguments) = (Arc::new(function), arguments.to_vec());
    Arc::new(ScalarFunctionExpr::new("bytes", function, arguments, field, Arc::default()))
}

fn floats(values: &dyn Array) -> Result<Float64Array> {
    Ok(cast(values, &DataType::Float64)?.as_primitive().clone())
}

fn value_bytes(arguments: &[ArrayRef]) -> Result<Float64Array> {
    let values = &arguments[0];
    Ok(match values.data_type().is_string() {
        true => floats(&length(values)?)?.iter().map(|bytes| bytes.unwrap_or(0.0)).collect(),
        false => (0..values.len()).map(|row| range_bytes(values, row..row + 1) as f64).collect(),
    })
}

/// `array_resize` refuses a count beyond a list's offsets before it allocates.
fn resized_element_bytes(count: &[ArrayRef]) -> Result<Float64Array> {
    let bytes = |count| if count > f64::from(i32::MAX) { 0.0 } else { ELEMENT_BYTES };
    Ok(element_counts(count)?.unary(bytes))
}

/// The arguments are a count, or a start and an end, with or without a step.
fn element_counts(arguments: &[ArrayRef]) -> Result<Float64Array> {
    let arguments = arguments.iter().map(|values| floats(values)).collect::<Result<Vec<_>>>()?;
    let count = |row| match &arguments[..] {
        all if all.iter().any(|values| values.is_null(row)) => 0.0,
        [count] => count.value(row),
        [start, end] => end.value(row) - start.value(row),
        [start, end, step] => (end.value(row) - start.value(row)) / step.value(row),
        _ => 0.0,
    };
    let counts = (0..arguments.first().map_or(0, Array::len)).map(count);
    Ok(counts.map(|count| if count.is_finite() { count.max(0.0) } else { 0.0 }).collect())
}
