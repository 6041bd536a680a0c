//! All that differs between the two versions of Arrow.

pub(crate) use chosen::*;

#[cfg(not(feature = "arrow-59"))]
mod chosen {
    pub(crate) use arrow::datatypes::Metadata;
    use arrow::datatypes::Schema;
    use parquet_rs::basic::LogicalType;

    pub(crate) const FILE_TYPE: Option<LogicalType> = Some(LogicalType::File);

    /// `None` if it is damaged.
    pub(crate) fn decode_schema(schema: arrow_ipc::Schema<'_>) -> Option<Schema> {
        arrow_ipc::convert::try_fb_to_schema(schema).ok()
    }
}

#[cfg(feature = "arrow-59")]
mod chosen {
    use arrow::datatypes::Schema;
    use parquet_rs::basic::LogicalType;

    pub(crate) type Metadata = std::collections::HashMap<String, String>;

    /// This version reads Parquet's `FILE` as an unknown type.
    pub(crate) const FILE_TYPE: Option<LogicalType> = None;

    /// `None` if it is damaged. This version has no decoder that returns an error.
    pub(crate) fn decode_schema(schema: arrow_ipc::Schema<'_>) -> Option<Schema> {
        std::panic::catch_unwind(|| arrow_ipc::convert::fb_to_schema(schema)).ok()
    }
}
