//! Reads a file's footer, and chooses types in which its columns decode without loss.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, Schema, SchemaRef, TimeUnit};
use parquet_rs::arrow::parquet_to_arrow_schema;
use parquet_rs::basic::{ConvertedType, Type as PhysicalType};
use parquet_rs::errors::Result as ParquetResult;
use parquet_rs::file::metadata::{
    ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataOptions, ParquetStatisticsPolicy,
};
use parquet_rs::file::reader::{ChunkReader, Length};
use parquet_rs::schema::types::{SchemaDescriptor, Type};

use super::convert::{PACKED_INTERVAL, as_views};
use super::footer_parts::FooterParts;
use super::input::Input;
use super::logical::{self, Node};
use super::{cannot_read, hint};
use crate::error::Result;
use crate::map::expanded;
use crate::names::with_unique_names;

pub(super) const ENCRYPTED_MAGIC: &[u8] = b"PARE";

pub(super) struct Footer {
    pub(super) input: Input,
    parts: FooterParts,
    /// The first of its parts.
    pub(super) first: Arc<ParquetMetaData>,
    pub(super) decoding: Arc<Decoding>,
    /// The schema that the file would have as a table of its own.
    pub(super) schema: Schema,
}

/// How a file is decoded. Columns are numbered as in `schema`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Decoding {
    /// The schema that is passed to the decoder. It has no metadata, so that more files form one
    /// group.
    pub(super) schema: SchemaRef,
    /// The columns whose type or name differs from what the decoder would infer.
    pub(super) overridden: Vec<usize>,
    pub(super) encrypted: Vec<usize>,
    /// The columns whose INT96 values are read in nanoseconds, though the file names no unit.
    pub(super) in_nanoseconds: Vec<usize>,
    /// Whether the footer's Parquet schema was changed from the one in the file.
    pub(super) is_rewritten: bool,
}

impl Footer {
    pub(super) fn read(
        input: &Input,
        statistics: ParquetStatisticsPolicy,
        in_nanoseconds: &[usize],
    ) -> Result<Self> {
        let magic = input.get_bytes(input.len().saturating_sub(4), 4);
        if magic.is_ok_and(|magic| magic == ENCRYPTED_MAGIC) {
            return Err(cannot_read(input.path(), "it is encrypted; decrypt it first"));
        }
        let options = ParquetMetaDataOptions::new()
            .with_column_stats_policy(statistics)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let parts = input.decode(|| FooterParts::find(input, options))?;
        let (hints, footer) = input.decode(|| {
            parts.decode(0).map(|footer| (hint::read(footer.file_metadata()), footer))
        })?;
        let hints = hints.map_err(|problem| cannot_read(input.path(), problem))?;
        input.decode(|| Self::interpret(input, parts, footer, &hints, in_nanoseconds))
    }

    /// The footer with some of its row groups, or `None` past the last such part.
    pub(super) fn part(&self, number: usize) -> Option<Result<Arc<ParquetMetaData>>> {
        (number < self.parts.count()).then(|| match number {
            0 => Ok(Arc::clone(&self.first)),
            _ => self.input.decode(|| self.parts.decode(number)).map(Arc::new),
        })
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = Result<Arc<ParquetMetaData>>> {
        (0..).map_while(|number| self.part(number))
    }

    fn interpret(
        input: &Input,
        mut parts: FooterParts,
        mut footer: ParquetMetaData,
        hints: &Schema,
        in_nanoseconds: &[usize],
    ) -> ParquetResult<Self> {
        let stated = footer.file_metadata().schema_descr_ptr();
        let inferred =
            parquet_to_arrow_schema(&stated, footer.file_metadata().key_value_metadata())?;

        let (mut decoded, mut fields, mut types) = (Vec::new(), Vec::new(), Vec::new());
        let mut overridden = Vec::new();
        let named = with_unique_names(inferred.fields().to_vec());
        for (index, (field, stored)) in
            named.iter().zip(stated.root_schema().get_fields()).enumerate()
        {
            let unit = match in_nanoseconds.contains(&index) {
                true => TimeUnit::Nanosecond,
                false => TimeUnit::Microsecond,
            };
            let column = Column::new(field, stored, hints.fields().get(index), unit)?;
            if column.is_overridden {
                overridden.push(index);
            }
            let bare = Arc::unwrap_or_clone(as_views(&column.decoded));
            decoded.push(bare.with_metadata(HashMap::new()));
            fields.push(column.field);
            types.push(Arc::new(column.stored));
        }

        let is_rewritten = !overridden.is_empty() && types != stated.root_schema().get_fields();
        if is_rewritten {
            let root = Type::group_type_builder(stated.name()).with_fields(types).build()?;
            drop(footer);
            parts.options.set_schema(Arc::new(SchemaDescriptor::new(Arc::new(root))));
            footer = parts.decode(0)?;
        }
        let chunks = footer.row_groups().iter().take(1).flat_map(|group| group.columns());
        let encrypted = chunks
            .enumerate()
            .filter(|(_, chunk)| is_encrypted(input.file(), chunk))
            .map(|(leaf, _)| stated.get_column_root_idx(leaf))
            .collect();
        Ok(Self {
            input: input.clone(),
            parts,
            first: Arc::new(footer),
            decoding: Arc::new(Decoding {
                schema: Arc::new(Schema::new(decoded)),
                overridden,
                encrypted,
                in_nanoseconds: in_nanoseconds.to_vec(),
                is_rewritten,
            }),
            schema: Schema::new_with_metadata(fields, inferred.metadata),
        })
    }
}

/// A plaintext footer marks an encrypted column only in fields that the Parquet library skips. But
/// an encrypted chunk is a chain of modules, each a length and that many bytes, that ends exactly
/// where the chunk does.
fn is_encrypted(file: &File, column: &ColumnChunkMetaData) -> bool {
    const NONCE_BYTES: u64 = 12;
    let (start, bytes) = column.byte_range();
    let (mut offset, end) = (start, start.saturating_add(bytes));
    while offset < end {
        let mut length = [0; 4];
        match file.read_exact_at(&mut length, offset).map(|()| u32::from_le_bytes(length).into()) {
            Ok(module_bytes @ NONCE_BYTES..) => offset += 4 + module_bytes,
            _ => return false,
        }
    }
    bytes > 0 && offset == end
}

/// One column, from its Parquet type to its field in the table.
struct Column {
    stored: Type,
    decoded: FieldRef,
    field: FieldRef,
    is_overridden: bool,
}

impl Column {
    fn new(
        inferred: &FieldRef,
        stated: &Type,
        hint: Option<&FieldRef>,
        int96_unit: TimeUnit,
    ) -> ParquetResult<Self> {
        let types = logical::types_of(stated)?;
        let hints = hint.map(|hint| logical::fields_of(&expanded(hint))).unwrap_or_default();
        let mut intervals: Vec<Node> = Vec::new();
        let mut is_overridden = inferred.name() != stated.name();
        let decoded = logical::map_nodes(inferred, |node, mut field| {
            let Some(stored) = types.get(&node) else { return field };
            if let Some(exact) =
                exact_type(&field, stored, hints.get(&node).map(Field::data_type), int96_unit)
            {
                intervals.extend((exact == PACKED_INTERVAL).then_some(node));
                field.set_data_type(exact);
                is_overridden = true;
            }
            logical::annotate(field, stored)
        });
        let field = logical::map_nodes(&expanded(&decoded), |node, field| {
            match intervals.contains(&node) {
                true => field.with_data_type(DataType::Interval(IntervalUnit::MonthDayNano)),
                false => field,
            }
        });

        // The decoder gives an INTERVAL's raw bytes only if the column is not annotated as one.
        let stored = logical::map_types(stated, |node, stored| match intervals.contains(&node) {
            true => logical::rebuild(&stored, stored.name(), ConvertedType::NONE, None),
            false => Ok(stored),
        })?;
        let info = stored.get_basic_info();
        let stored = match inferred.name() {
            name if name == stored.name() => stored,
            name => logical::rebuild(
                &stored,
                name,
                info.converted_type(),
                info.logical_type_ref().cloned(),
            )?,
        };
        Ok(Self { stored, decoded, field, is_overridden })
    }
}

/// The type to decode a leaf in, where the one that the decoder has inferred loses something.
fn exact_type(
    inferred: &Field,
    stored: &Type,
    hint: Option<&DataType>,
    int96_unit: TimeUnit,
) -> Option<DataType> {
    use DataType::{Interval, Timestamp};
    let is_int96 = stored.is_primitive() && stored.get_physical_type() == PhysicalType::INT96;
    match (inferred.data_type(), hint) {
        // The decoder would choose nanoseconds, in which the year 9999 silently wraps around.
        (_, None) if is_int96 => Some(Timestamp(int96_unit, None)),
        // The decoder drops the zone if the writer changed the unit, as it must for seconds.
        (Timestamp(unit, Some(zone)), Some(Timestamp(_, Some(named)))) if zone != named => {
            Some(Timestamp(*unit, Some(Arc::clone(named))))
        }
        (Interval(_), Some(Interval(IntervalUnit::YearMonth | IntervalUnit::DayTime))) => None,
        // The decoder would keep either the months or the days and time, and lose the other.
        (Interval(_), _) => Some(PACKED_INTERVAL),
        _ => None,
    }
}
