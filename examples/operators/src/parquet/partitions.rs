//! Hive partitions: folders named `column=value`, which hold a column that their files lack.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, new_null_array};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::TimeUnit;
use arrow::error::ArrowError;

use crate::rows::cast_exactly;

const NULL_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

/// The columns of the folders between `root` and `file`. A value of `None` is NULL.
pub(super) fn values(root: &Path, file: &Path) -> impl Iterator<Item = (String, Option<String>)> {
    let folders = file.parent().and_then(|parent| parent.strip_prefix(root).ok());
    // An escape that does not decode to UTF-8 is kept as it is.
    let unescape = |text: &str| {
        percent_encoding::percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned()
    };
    folders.into_iter().flatten().filter_map(move |folder| {
        let (name, value) = folder.to_str()?.split_once('=')?;
        Some((unescape(name), (value != NULL_VALUE).then(|| unescape(value))))
    })
}

/// `value` as an array of one row.
pub(super) fn parse(value: Option<&str>, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    match value {
        Some(text) => cast_exactly(&(Arc::new(StringArray::from(vec![text])) as _), data_type),
        None => Ok(new_null_array(data_type, 1)),
    }
}

/// Whether `data_type` holds the value as it is. Parsing would round a decimal, cut a timestamp to a
/// date or a coarser unit, and drop its offset.
pub(super) fn is_exact(value: Option<&str>, data_type: &DataType) -> bool {
    let Ok(parsed) = parse(value, data_type) else { return false };
    match (data_type, infer_type(value)) {
        (
            &(Decimal32(_, scale)
            | Decimal64(_, scale)
            | Decimal128(_, scale)
            | Decimal256(_, scale)),
            _,
        ) => {
            let fraction =
                value.and_then(|text| text.split_once('.')).map_or("", |(_, digits)| digits);
            fraction.trim_end_matches('0').len() <= usize::try_from(scale).unwrap_or(0)
        }
        (Date32 | Date64 | Timestamp(_, None), Timestamp(_, Some(_))) => false,
        (Date32 | Date64 | Timestamp(..), own @ Timestamp(..)) => {
            let has_same_zone =
                matches!(own, Timestamp(_, Some(_))) || !matches!(data_type, Timestamp(_, Some(_)));
            has_same_zone && cast_exactly(&parsed, &own).ok() == parse(value, &own).ok()
        }
        _ => true,
    }
}

/// A value has a type only if it is spelled as writers spell that type, so `007` stays text.
pub(super) fn infer_type(value: Option<&str>) -> DataType {
    let Some(text) = value else { return Null };
    if text.parse::<i64>().is_ok_and(|number| number.to_string() == text) {
        return Int64;
    }
    let pattern = text.replace(|char: char| char.is_ascii_digit(), "0");
    temporal_type(&pattern).filter(|found| parse(value, found).is_ok()).unwrap_or(Utf8)
}

/// `pattern` has a zero for each digit.
fn temporal_type(pattern: &str) -> Option<DataType> {
    let time = pattern.strip_prefix("0000-00-00")?;
    if time.is_empty() {
        return Some(Date32);
    }
    let rest = time.strip_prefix([' ', 'T'])?.strip_prefix("00:00:00")?;
    let (fraction, offset) = rest.split_at(rest.find(['Z', '+', '-']).unwrap_or(rest.len()));
    let unit = match fraction.len() {
        ..=7 => TimeUnit::Microsecond,
        8..=10 => TimeUnit::Nanosecond,
        _ => return None,
    };
    Some(Timestamp(unit, (!offset.is_empty()).then(|| "+00:00".into())))
}
