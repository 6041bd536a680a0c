//! Unites the fields that two files have for one column.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, FieldRef, Fields, IntervalUnit};

use super::cannot_read;
use super::convert::list_item;
use super::logical::{ADJUSTED_TO_UTC_KEY, LOGICAL_TYPE_KEY};
use super::metadata::unite_notes;
use crate::error::OperatorError;
use crate::rows::{common_type, is_bytes, nullable};
use crate::version::Metadata;

/// The entries that both have.
pub(super) fn shared_metadata(ours: &Metadata, theirs: &Metadata) -> Metadata {
    let mut shared = ours.clone();
    shared.retain(|key, value| theirs.get(key) == Some(value));
    shared
}

/// The result has the names of `ours`. `None` means that the types conflict.
pub(super) fn unite(ours: &FieldRef, theirs: &FieldRef) -> Option<FieldRef> {
    if ours == theirs {
        return Some(Arc::clone(ours));
    } else if theirs.data_type().is_null() {
        return Some(nullable(ours));
    } else if ours.data_type().is_null() {
        return Some(Arc::new(theirs.as_ref().clone().with_name(ours.name()).with_nullable(true)));
    }
    let logical_types = [ours, theirs].map(|side| side.metadata().get(LOGICAL_TYPE_KEY));
    // The fields of a VARIANT are its encoding, and mean something else once others are added.
    let is_encoded_apart =
        logical_types[0].is_some() && !is_same_logical_type(ours.data_type(), theirs.data_type());
    let extensions = [ours, theirs].map(|side| {
        let parameters = side.extension_type_metadata().filter(|text| !["", "{}"].contains(text));
        side.extension_type_name().map(|name| (name, parameters))
    });
    if logical_types[0] != logical_types[1]
        || is_encoded_apart
        || matches!(extensions, [Some(ours), Some(theirs)] if ours != theirs)
    {
        return None;
    }

    let mut metadata = shared_metadata(ours.metadata(), theirs.metadata());
    if [ours, theirs].iter().any(|side| side.metadata().contains_key(ADJUSTED_TO_UTC_KEY)) {
        metadata.insert(ADJUSTED_TO_UTC_KEY.to_owned(), String::new());
    }
    let is_nullable = ours.is_nullable() || theirs.is_nullable();
    let united = Field::new(ours.name(), unite_types(ours, theirs)?, is_nullable);
    unite_notes(united.with_metadata(metadata), [ours, theirs]).map(Arc::new)
}

/// Whether they differ at most in the layout of lists and strings.
fn is_same_logical_type(ours: &DataType, theirs: &DataType) -> bool {
    match (ours, theirs, list_item(ours).zip(list_item(theirs))) {
        (Struct(ours), Struct(theirs), _) => {
            ours.len() == theirs.len()
                && ours.iter().zip(theirs).all(|(ours, theirs)| {
                    ours.name() == theirs.name()
                        && is_same_logical_type(ours.data_type(), theirs.data_type())
                })
        }
        (_, _, Some((ours, theirs))) => is_same_logical_type(ours.data_type(), theirs.data_type()),
        _ => ours == theirs || [ours, theirs].into_iter().all(is_bytes),
    }
}

fn unite_types(our_field: &Field, their_field: &Field) -> Option<DataType> {
    let (ours, theirs) = (our_field.data_type(), their_field.data_type());
    let (narrow, wide) = match ours.primitive_width() <= theirs.primitive_width() {
        true => (ours, theirs),
        false => (theirs, ours),
    };
    Some(match (ours, theirs) {
        _ if ours == theirs => ours.clone(),
        (Struct(ours), Struct(theirs)) => Struct(unite_structs(ours, theirs)?),
        (Map(ours, is_sorted), Map(theirs, is_also_sorted)) => {
            let (Struct(our_pair), Struct(their_pair)) = (ours.data_type(), theirs.data_type())
            else {
                return None;
            };
            let pair = our_pair.iter().zip(their_pair).map(|(ours, theirs)| unite(ours, theirs));
            let entries =
                ours.as_ref().clone().with_data_type(Struct(pair.collect::<Option<_>>()?));
            Map(Arc::new(entries), *is_sorted && *is_also_sorted)
        }
        _ if let Some((our_item, their_item)) = list_item(ours).zip(list_item(theirs)) => {
            let item = unite(our_item, their_item)?;
            match (ours, theirs) {
                (FixedSizeList(_, ours), FixedSizeList(_, theirs)) if ours == theirs => {
                    FixedSizeList(item, *ours)
                }
                (List(_) | FixedSizeList(..), List(_) | FixedSizeList(..)) => List(item),
                _ => LargeList(item),
            }
        }
        (Interval(_), Interval(_)) => Interval(IntervalUnit::MonthDayNano),
        (Date32 | Date64, Timestamp(_, None)) => theirs.clone(),
        (Timestamp(_, None), Date32 | Date64) => ours.clone(),
        _ if ours.is_floating() && theirs.is_floating() => wide.clone(),
        _ if narrow.is_unsigned_integer() && wide.is_unsigned_integer() => wide.clone(),
        _ if narrow.is_integer()
            && wide.is_signed_integer()
            && narrow.primitive_width() < wide.primitive_width() =>
        {
            wide.clone()
        }
        // More readers support this layout than support views.
        _ => match common_type(our_field, their_field).ok()? {
            Utf8View => LargeUtf8,
            common => common,
        },
    })
}

fn unite_structs(ours: &Fields, theirs: &Fields) -> Option<Fields> {
    let known = ours.iter().map(|field| match theirs.find(field.name()) {
        Some((_, other)) => unite(field, other),
        None => Some(nullable(field)),
    });
    let added = theirs.iter().filter(|field| ours.find(field.name()).is_none());
    known.chain(added.map(|field| Some(nullable(field)))).collect()
}

/// The error for two files whose columns do not [`unite`].
pub(super) fn conflict(file: (&Path, &Field), other: (&Path, &Field)) -> OperatorError {
    let describe = |field: &Field| {
        let logical_type = field.metadata().get(LOGICAL_TYPE_KEY).map(String::as_str);
        match logical_type.or(field.extension_type_name()) {
            Some(name) => format!("{} as {name}", field.data_type()),
            None => field.data_type().to_string(),
        }
    };
    let (name, path) = (file.1.name(), other.0.display());
    let problem = match (describe(file.1), describe(other.1)) {
        (own, others) if own == others => {
            format!(
                "its column \"{name}\" has another coordinate system or annotation than in {path}"
            )
        }
        (own, others) => format!("its column \"{name}\" has type {own}, but {others} in {path}"),
    };
    cannot_read(file.0, problem)
}
