//! Parquet's logical types that Arrow has no type for. A field carries its own in its metadata.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use parquet_rs::basic::{ConvertedType, LogicalType};
use parquet_rs::errors::Result;
use parquet_rs::schema::types::Type;
use serde_json::{Value, json};

use crate::map::map_children;
use crate::version::FILE_TYPE;

/// Its value is a JSON array of the type's name and its parameters.
pub(super) const LOGICAL_TYPE_KEY: &str = "memweir:logical_type";

/// Marks TIME WITH TIME ZONE. The Parquet library heeds it when it writes.
pub(super) const ADJUSTED_TO_UTC_KEY: &str = "adjusted_to_utc";

/// Identifies a leaf or a struct in both a column's Arrow field and its Parquet type, whose trees
/// differ at lists.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    first_leaf: usize,
    children: Vec<String>,
}

/// The column with `change` applied to each leaf and struct in it.
pub(super) fn map_nodes(
    column: &FieldRef,
    mut change: impl FnMut(Node, Field) -> Field,
) -> FieldRef {
    fn visit(
        field: &FieldRef,
        leaves: &mut usize,
        change: &mut dyn FnMut(Node, Field) -> Field,
    ) -> FieldRef {
        let first_leaf = *leaves;
        let field = map_children(field, &mut |child| visit(child, leaves, change));
        let children = match field.data_type() {
            DataType::Struct(fields) => fields.iter().map(|child| child.name().clone()).collect(),
            nested if nested.is_nested() => return field,
            _ => {
                *leaves += 1;
                Vec::new()
            }
        };
        Arc::new(change(Node { first_leaf, children }, Arc::unwrap_or_clone(field)))
    }
    visit(column, &mut 0, &mut change)
}

/// The column with `change` applied to each type in it.
pub(super) fn map_types(
    column: &Type,
    mut change: impl FnMut(Node, Type) -> Result<Type>,
) -> Result<Type> {
    fn visit(
        mut node: Type,
        leaves: &mut usize,
        change: &mut dyn FnMut(Node, Type) -> Result<Type>,
    ) -> Result<Type> {
        let (first_leaf, mut children) = (*leaves, Vec::new());
        match &mut node {
            Type::PrimitiveType { .. } => *leaves += 1,
            Type::GroupType { fields, .. } => {
                for field in fields {
                    children.push(field.name().to_owned());
                    *field = Arc::new(visit(Type::clone(field), leaves, change)?);
                }
            }
        }
        change(Node { first_leaf, children }, node)
    }
    visit(column.clone(), &mut 0, &mut change)
}

/// The types in a column.
pub(super) fn types_of(column: &Type) -> Result<HashMap<Node, Type>> {
    let mut types = HashMap::new();
    map_types(column, |node, found| {
        types.insert(node, found.clone());
        Ok(found)
    })?;
    Ok(types)
}

/// The leaves and structs in a column.
pub(super) fn fields_of(column: &FieldRef) -> HashMap<Node, Field> {
    let mut fields = HashMap::new();
    map_nodes(column, |node, field| {
        fields.insert(node, field.clone());
        field
    });
    fields
}

/// `original` under this name and annotation.
pub(super) fn rebuild(
    original: &Type,
    name: &str,
    converted: ConvertedType,
    logical: Option<LogicalType>,
) -> Result<Type> {
    let info = original.get_basic_info();
    let id = info.has_id().then(|| info.id());
    match *original {
        Type::PrimitiveType { physical_type, type_length, scale, precision, .. } => {
            Type::primitive_type_builder(name, physical_type)
                .with_length(type_length)
                .with_precision(precision)
                .with_scale(scale)
                .with_repetition(info.repetition())
                .with_converted_type(converted)
                .with_logical_type(logical)
                .with_id(id)
                .build()
        }
        Type::GroupType { ref fields, .. } => Type::group_type_builder(name)
            .with_fields(fields.clone())
            .with_repetition(info.repetition())
            .with_converted_type(converted)
            .with_logical_type(logical)
            .with_id(id)
            .build(),
    }
}

/// Records in `field`'s metadata the logical type of `stored`, where its Arrow type would lose it.
pub(super) fn annotate(mut field: Field, stored: &Type) -> Field {
    let info = stored.get_basic_info();
    let description = match (info.logical_type_ref(), info.converted_type()) {
        (Some(LogicalType::Time(time)), _) if time.is_adjusted_to_u_t_c => {
            field.metadata_mut().insert(ADJUSTED_TO_UTC_KEY.to_owned(), String::new());
            return field;
        }
        (Some(LogicalType::Enum), _) | (None, ConvertedType::ENUM) => json!(["ENUM"]),
        (Some(LogicalType::Bson), _) | (None, ConvertedType::BSON) => json!(["BSON"]),
        (Some(own), _) if Some(own) == FILE_TYPE.as_ref() => json!(["FILE"]),
        (Some(LogicalType::Variant(variant)), _) => {
            json!(["VARIANT", variant.specification_version])
        }
        (Some(LogicalType::Geometry(geometry)), _) => json!(["GEOMETRY", geometry.crs]),
        (Some(LogicalType::Geography(geography)), _) => {
            let edges = geography.algorithm.map(|algorithm| algorithm.to_string());
            json!(["GEOGRAPHY", geography.crs, edges])
        }
        (Some(LogicalType::_Unknown { field_id }), _) => json!(["unknown", field_id]),
        _ => return field,
    };
    field.metadata_mut().insert(LOGICAL_TYPE_KEY.to_owned(), description.to_string());
    field
}

/// The logical type that [`annotate`] recorded. The error names one that cannot be written.
pub(super) fn annotation(field: &Field) -> Result<Option<LogicalType>, &str> {
    let Some(text) = field.metadata().get(LOGICAL_TYPE_KEY) else { return Ok(None) };
    let description: Value = serde_json::from_str(text).unwrap_or_default();
    let crs = || description[1].as_str().map(str::to_owned);
    use DataType::{Binary, BinaryView, LargeBinary, Struct};
    let is_binary = matches!(field.data_type(), Binary | LargeBinary | BinaryView);
    let is_struct = matches!(field.data_type(), Struct(_));
    let (fits, logical) = match description[0].as_str() {
        Some("ENUM") => (is_binary, LogicalType::Enum),
        Some("BSON") => (is_binary, LogicalType::Bson),
        Some("FILE") => (is_struct, FILE_TYPE.ok_or(text.as_str())?),
        Some("VARIANT") => {
            (is_struct, LogicalType::variant(description[1].as_i64().map(|version| version as i8)))
        }
        Some("GEOMETRY") => (is_binary, LogicalType::geometry(crs())),
        Some("GEOGRAPHY") => {
            let edges = description[2].as_str().map(str::parse).transpose();
            (is_binary, LogicalType::geography(crs(), edges.map_err(|_| text.as_str())?))
        }
        _ => return Err(text),
    };
    // A cast in SQL changes a field's type, and keeps its metadata.
    Ok(fits.then_some(logical))
}
