//! A file's key-value metadata, on its way through a query.
//!
//! pandas and GeoParquet each describe the columns in one JSON document. Each column's entry moves
//! to its field, so that it survives joins, groups and new names, and a writer puts the documents
//! together again. Other keys stay with the schema.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Schema};
use serde_json::{Value, json};

use super::convert::as_views;
use crate::version::Metadata;

const PANDAS_KEY: &str = "memweir:pandas";
const GEO_KEY: &str = "memweir:geo";

/// A hash of the columns that the other keys were written for.
const COLUMNS_KEY: &str = "memweir:columns";

/// Readers prefer these to the Parquet schema, so they are dropped when the columns change.
fn describes_columns(key: &str) -> bool {
    ["pandas", "huggingface", "r", "org.apache.spark.sql.parquet.row.metadata"].contains(&key)
        || [".schema", ".descriptor", ".class"].iter().any(|end| key.ends_with(end))
}

/// A name for the field's type that is the same for every layout of a string.
fn type_name(field: &Field) -> String {
    as_views(&Arc::new(field.clone())).data_type().to_string()
}

fn columns_hash(fields: &[FieldRef]) -> String {
    let mut hasher = DefaultHasher::new();
    for field in fields {
        (field.name(), field.is_nullable(), type_name(field)).hash(&mut hasher);
    }
    hasher.finish().to_string()
}

fn parse(metadata: &Metadata, key: &str) -> Option<Value> {
    serde_json::from_str(metadata.get(key)?).ok().filter(Value::is_object)
}

/// A file's schema, with what its metadata says of each column moved to that column.
pub(super) fn distribute(schema: Schema) -> Schema {
    let (mut fields, mut file) = (schema.fields.to_vec(), schema.metadata);
    let mut attach = |key: &str, name: &Value, mut note: Value| {
        if let Some(field) = fields.iter_mut().find(|field| name == field.name().as_str()) {
            (note["name"], note["type"]) = (name.clone(), type_name(field).into());
            Arc::make_mut(field).metadata_mut().insert(key.to_owned(), note.to_string());
        }
    };
    if let Some(mut pandas) = parse(&file, "pandas") {
        // A range index is in no column, and would label other rows once they have moved.
        let (columns, index) = (pandas["columns"].take(), pandas["index_columns"].take());
        for column in columns.as_array().into_iter().flatten().filter(|column| column.is_object()) {
            let name = column.get("field_name").unwrap_or(&column["name"]);
            let level = index.as_array().and_then(|index| index.iter().position(|own| own == name));
            attach(PANDAS_KEY, name, json!({ "level": level, "column": column }));
        }
        file.insert("pandas".to_owned(), pandas.to_string());
    }
    if let Some(geo) = parse(&file, "geo") {
        let columns = geo["columns"].as_object().into_iter().flatten();
        for (name, column) in columns.filter(|(_, column)| column.is_object()) {
            let is_primary = geo["primary_column"] == **name;
            let note =
                json!({ "version": geo["version"], "primary": is_primary, "column": column });
            attach(GEO_KEY, &name.as_str().into(), note);
        }
        file.remove("geo");
    }
    if file.keys().any(|key| describes_columns(key)) {
        file.insert(COLUMNS_KEY.to_owned(), columns_hash(&fields));
    }
    Schema::new_with_metadata(fields, file)
}

/// The note that [`distribute`] attached under `key`, unless the field's type has changed since.
fn note(field: &Field, key: &str) -> Option<Value> {
    parse(field.metadata(), key)
        .filter(|note| note["type"] == type_name(field) && note["column"].is_object())
}

/// The key-value metadata of a file with this schema.
pub(super) fn assemble(schema: &Schema) -> Metadata {
    let mut file = schema.metadata().clone();
    if file.remove(COLUMNS_KEY).is_some_and(|hash| hash != columns_hash(schema.fields())) {
        file.retain(|key, _| !describes_columns(key));
    }
    let notes = |key| {
        schema.fields().iter().filter_map(move |field| Some((field.name(), note(field, key)?)))
    };

    let (mut columns, mut index) = (Vec::new(), Vec::new());
    for (name, mut note) in notes(PANDAS_KEY) {
        if note["name"] == **name {
            index.extend(note["level"].as_u64().map(|level| (level, name)));
        } else {
            note["column"]["name"] = name.as_str().into();
            note["column"]["field_name"] = name.as_str().into();
        }
        columns.push(note["column"].take());
    }
    let rest = parse(&file, "pandas");
    if !columns.is_empty() || rest.as_ref().is_some_and(|rest| rest["columns"].is_null()) {
        index.sort_by_key(|&(level, _)| level);
        let mut pandas = rest.unwrap_or_else(|| json!({ "column_indexes": [] }));
        pandas["index_columns"] = index.into_iter().map(|(_, name)| name.as_str()).collect();
        pandas["columns"] = columns.into();
        file.insert("pandas".to_owned(), pandas.to_string());
    }

    let mut geometries: Vec<_> = notes(GEO_KEY).collect();
    geometries.sort_by_key(|(_, note)| note["primary"] != true);
    if let Some((primary, first)) = geometries.first() {
        let mut geo = json!({ "version": first["version"], "primary_column": primary });
        for (name, mut note) in geometries {
            let boxes = note["column"]["covering"]["bbox"]["xmin"][0].as_str();
            if note["name"] != **name || boxes.is_none_or(|boxes| schema.index_of(boxes).is_err()) {
                remove(&mut note["column"], "covering");
            }
            geo["columns"][name] = note["column"].take();
        }
        file.insert("geo".to_owned(), geo.to_string());
    }
    file
}

fn remove(object: &mut Value, key: &str) {
    object.as_object_mut().and_then(|object| object.remove(key));
}

/// The field without what [`distribute`] attached.
pub(super) fn without_notes(mut field: Field) -> Field {
    field.metadata_mut().retain(|key, _| key != PANDAS_KEY && key != GEO_KEY);
    field
}

/// Gives `united` the notes that hold for both `sides`. Geometries in two coordinate systems have
/// none, and do not unite.
pub(super) fn unite_notes(mut united: Field, sides: [&Field; 2]) -> Option<Field> {
    let own_type = type_name(&united);
    let pandas = sides.into_iter().filter_map(|side| note(side, PANDAS_KEY));
    // With a nullable type such as `Int64`, pandas does not turn integers into floats.
    let is_nullable = |note: &Value| {
        let numpy_type = note["column"]["numpy_type"].as_str();
        numpy_type.is_some_and(|name| name.starts_with("Int") || name.starts_with("UInt"))
    };
    let chosen = match pandas.clone().find(is_nullable) {
        Some(mut note) if united.data_type().is_integer() => {
            note["type"] = own_type.as_str().into();
            note["column"]["numpy_type"] = own_type.as_str().into();
            note["column"]["pandas_type"] = own_type.to_lowercase().into();
            Some(note)
        }
        _ => pandas.clone().find(|note| note["type"] == own_type),
    };
    united.metadata_mut().extend(chosen.map(|note| (PANDAS_KEY.to_owned(), note.to_string())));

    let geo = match sides.map(|side| note(side, GEO_KEY)) {
        [Some(ours), Some(theirs)] if ours == theirs => Some(ours),
        [Some(ours), Some(theirs)]
            if ["crs", "edges", "encoding"]
                .iter()
                .any(|key| ours["column"].get(key) != theirs["column"].get(key)) =>
        {
            return None;
        }
        [ours, theirs] => ours.or(theirs).map(|mut note| {
            // These are statistics of one file.
            remove(&mut note["column"], "bbox");
            note["column"]["geometry_types"] = json!([]);
            note
        }),
    };
    united.metadata_mut().extend(geo.map(|note| (GEO_KEY.to_owned(), note.to_string())));
    Some(united)
}
