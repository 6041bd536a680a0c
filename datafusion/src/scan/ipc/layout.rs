//! Which buffers and dictionaries of a message belong to which column.

use datafusion::arrow::ipc::{Field, MetadataVersion, RecordBatch, Type, UnionMode};

/// What a column has in each batch, with the columns nested in it.
#[derive(Default)]
pub(super) struct Layout {
    buffers: usize,
    /// Arrays of views, for each of which a batch counts its further buffers.
    views: usize,
    /// Before version 5, each has a validity buffer too.
    unions: usize,
    /// With those that the values of a dictionary use.
    pub(super) dictionaries: Vec<i64>,
}

impl Layout {
    pub(super) fn of(field: Field<'_>) -> Self {
        let mut layout = Self::default();
        match field.type_type() {
            Type::Null | Type::RunEndEncoded => {}
            Type::Struct_ | Type::FixedSizeList => layout.buffers = 1,
            Type::Utf8 | Type::LargeUtf8 | Type::Binary | Type::LargeBinary => layout.buffers = 3,
            Type::ListView | Type::LargeListView => layout.buffers = 3,
            Type::Utf8View | Type::BinaryView => (layout.buffers, layout.views) = (2, 1),
            Type::Union => {
                let mode = field.type_as_union().map(|union| union.mode());
                layout.buffers = 1 + usize::from(mode == Some(UnionMode::Dense));
                layout.unions = 1;
            }
            _ => layout.buffers = 2,
        }
        for child in field.children().into_iter().flatten().map(Self::of) {
            layout.buffers += child.buffers;
            layout.views += child.views;
            layout.unions += child.unions;
            layout.dictionaries.extend(child.dictionaries);
        }
        let Some(encoding) = field.dictionary() else { return layout };
        layout.dictionaries.push(encoding.id());
        Self { buffers: 2, views: 0, unions: 0, ..layout }
    }
}

/// For each buffer of `batch` in turn, whether its column is among `columns`, which ascend.
pub(super) fn projected_buffers(
    layouts: &[Layout],
    columns: &[usize],
    batch: RecordBatch<'_>,
    version: MetadataVersion,
) -> Vec<bool> {
    let total = batch.buffers().map_or(0, |buffers| buffers.len());
    let mut further = batch.variadicBufferCounts().into_iter().flatten();
    let mut flags = Vec::with_capacity(total);
    for (column, layout) in layouts.iter().enumerate() {
        // The decoder reports a count that is wrong.
        let further = further.by_ref().take(layout.views).map(|count| total.min(count as usize));
        let validities = if version < MetadataVersion::V5 { layout.unions } else { 0 };
        let end = flags.len() + layout.buffers + validities + further.sum::<usize>();
        flags.resize(end.min(total), columns.binary_search(&column).is_ok());
    }
    flags
}
