//! Reads the Arrow schema that a writer stored in a file. The decoder applies only part of it.

use arrow::datatypes::Schema;
use base64::prelude::{BASE64_STANDARD, Engine};
use parquet_rs::arrow::ARROW_SCHEMA_META_KEY;
use parquet_rs::file::metadata::FileMetaData;

use crate::version::decode_schema;

/// The schema is empty if the file has none. The error names a column that Arrow has no type for.
pub(super) fn read(file: &FileMetaData) -> Result<Schema, String> {
    let mut entries = file.key_value_metadata().into_iter().flatten();
    let text = entries
        .find(|entry| entry.key == ARROW_SCHEMA_META_KEY)
        .and_then(|entry| entry.value.as_ref());
    let bytes = text.and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default();
    // A continuation marker and a length come first, except from old writers.
    let message = bytes.get(8..).filter(|_| bytes.starts_with(&[0xff; 4])).unwrap_or(&bytes);
    let schema =
        arrow_ipc::root_as_message(message).ok().and_then(|message| message.header_as_schema());
    if let Some(column) = schema.and_then(|schema| schema.fields()?.iter().find(has_wide_integers))
    {
        let name = column.name().unwrap_or_default();
        return Err(format!(
            "its column \"{name}\" has 128-bit integers; cast them to decimals first"
        ));
    }
    // The decoder itself reports a damaged schema.
    Ok(schema.and_then(decode_schema).unwrap_or_else(Schema::empty))
}

/// Polars writes 128-bit integers as binary strings, which only this schema identifies.
fn has_wide_integers(field: &arrow_ipc::Field<'_>) -> bool {
    field.type_as_int().is_some_and(|integer| integer.bitWidth() == 128)
        || field
            .children()
            .is_some_and(|children| children.iter().any(|child| has_wide_integers(&child)))
}
