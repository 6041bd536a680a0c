//! What each operator should give, worked out in the plainest way.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::data::{Row, Value};
use crate::{Aggregate, JoinType, SortKey};

pub const JOIN_TYPES: [JoinType; 11] = {
    use JoinType::*;
    [Inner, Left, Right, Full, Semi, Anti, NotIn, Mark, RightSemi, RightAnti, RightMark]
};

/// One value for all that SQL calls equal.
pub fn canonical(value: &Value) -> Value {
    match *value {
        Value::Float(bits) if f64::from_bits(bits).is_nan() => Value::float(f64::NAN.abs()),
        Value::Float(bits) if f64::from_bits(bits) == 0.0 => Value::float(0.0),
        _ => value.clone(),
    }
}

pub fn key(row: &Row, columns: &[usize]) -> Row {
    columns.iter().map(|&column| canonical(&row[column])).collect()
}

pub fn groups<'a>(rows: &'a [Row], columns: &[usize]) -> BTreeMap<Row, Vec<&'a Row>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|row| groups.entry(key(row, columns)).or_default().push(row));
    groups
}

fn compare(left: &Value, right: &Value) -> Ordering {
    match (left, right) {
        (Value::Float(left), Value::Float(right)) => {
            let (left, right) = (f64::from_bits(*left), f64::from_bits(*right));
            left.partial_cmp(&right).unwrap_or(left.is_nan().cmp(&right.is_nan()))
        }
        _ => left.cmp(right),
    }
}

/// Each key of `order` comes with the position of its column.
pub fn compare_rows(left: &Row, right: &Row, order: &[(usize, SortKey)]) -> Ordering {
    let by_key = |(column, key): &(usize, SortKey)| {
        let (left, right) = (&left[*column], &right[*column]);
        let (order, is_reversed) = match (*left == Value::Null, *right == Value::Null) {
            (false, false) => (compare(left, right), key.descending),
            (left, right) => (left.cmp(&right), key.nulls_first),
        };
        if is_reversed { order.reverse() } else { order }
    };
    order.iter().map(by_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// Both sides have `width` columns, and their keys in the same ones.
pub fn join(
    left: &[Row],
    right: &[Row],
    width: usize,
    keys: &[usize],
    join_type: JoinType,
) -> Vec<Row> {
    let can_match = |left: &Row, _: &Row| !key(left, keys).contains(&Value::Null);
    join_where(left, right, width, keys, join_type, can_match)
}

/// A pair matches if its keys are the same, NULLs included, and it meets `condition`.
pub fn join_where(
    left: &[Row],
    right: &[Row],
    width: usize,
    keys: &[usize],
    join_type: JoinType,
    condition: impl Fn(&Row, &Row) -> bool,
) -> Vec<Row> {
    use JoinType::*;
    let (nulls, mut output) = (vec![Value::Null; width], Vec::new());
    let has_null = |row: &Row| key(row, keys).contains(&Value::Null);
    let marked =
        |row: &Row, is_matched: bool| [&row[..], &[Value::Text(is_matched.to_string())]].concat();
    let (left_groups, right_groups) = (groups(left, keys), groups(right, keys));
    let right_has_null = right.iter().any(has_null);
    for row in left {
        let partners = right_groups.get(&key(row, keys)).into_iter().flatten();
        let mut partners = partners.filter(|partner| condition(row, partner)).peekable();
        match (join_type, partners.peek().is_some()) {
            (Inner | Left | Right | Full, true) => {
                output.extend(partners.map(|partner| [&row[..], partner].concat()));
            }
            (Left | Full, false) => output.push([&row[..], &nulls].concat()),
            (Semi, true) | (Anti, false) => output.push(row.clone()),
            (Mark, is_matched) => output.push(marked(row, is_matched)),
            (NotIn, false) if right.is_empty() || !(has_null(row) || right_has_null) => {
                output.push(row.clone())
            }
            _ => {}
        }
    }
    for row in right {
        let mut partners = left_groups.get(&key(row, keys)).into_iter().flatten();
        match (join_type, partners.any(|partner| condition(partner, row))) {
            (Right | Full, false) => output.push([&nulls[..], row].concat()),
            (RightSemi, true) | (RightAnti, false) => output.push(row.clone()),
            (RightMark, is_matched) => output.push(marked(row, is_matched)),
            _ => {}
        }
    }
    output
}

/// One function of one group, whose columns have these `names`. Floats come out canonical.
pub fn function(rows: &[&Row], names: &[&str], function: &Aggregate) -> Value {
    let Some(name) = function.column() else { return Value::count(rows.len()) };
    let column = names.iter().position(|known| *known == name).unwrap();
    let values = rows.iter().map(|row| canonical(&row[column]));
    let values: Vec<Value> = values.filter(|value| *value != Value::Null).collect();
    let sum = values.iter().cloned().reduce(|sum, value| match (sum, value) {
        (Value::Int(sum), Value::Int(value)) => Value::Int(sum + value),
        (Value::Float(sum), Value::Float(value)) => {
            Value::float(f64::from_bits(sum) + f64::from_bits(value))
        }
        _ => Value::Null,
    });
    let result = match function {
        Aggregate::CountRows | Aggregate::Count(_) => Some(Value::count(values.len())),
        Aggregate::CountDistinct(_) => Some(Value::count(BTreeSet::from_iter(&values).len())),
        Aggregate::Min(_) => values.into_iter().min_by(compare),
        Aggregate::Max(_) => values.into_iter().max_by(compare),
        Aggregate::Sum(_) | Aggregate::WideSum(_) => sum,
        Aggregate::Avg(_) => sum.map(|sum| match sum {
            Value::Int(sum) => Value::float(sum as f64 / values.len() as f64),
            Value::Float(sum) => Value::float(f64::from_bits(sum) / values.len() as f64),
            other => other,
        }),
    };
    result.as_ref().map_or(Value::Null, canonical)
}

pub fn aggregate(
    rows: &[Row],
    names: &[&str],
    keys: &[usize],
    functions: &[Aggregate],
) -> Vec<Row> {
    let mut groups = groups(rows, keys);
    if keys.is_empty() {
        groups.entry(Vec::new()).or_default();
    }
    let output = |(mut key, rows): (Row, Vec<&Row>)| {
        key.extend(functions.iter().map(|each| function(&rows, names, each)));
        key
    };
    groups.into_iter().map(output).collect()
}

/// Which zero or NaN stands for a group is left open.
pub fn canonical_rows(rows: &[Row]) -> Vec<Row> {
    rows.iter().map(|row| row.iter().map(canonical).collect()).collect()
}
