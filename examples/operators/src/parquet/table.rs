//! A Parquet file, or a folder of them, and the schema that they have together.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::group::FileGroup;
use super::input::Input;
use super::metadata::distribute;
use super::unite::{conflict, shared_metadata, unite};
use super::{cannot_read, files, int96, partitions};
use crate::error::Result;
use crate::rows::{common_type, nullable};

/// A table to [`scan`](crate::Plan::scan). Opening it reads every footer, and keeps none.
///
/// A folder is searched with its subfolders. Names that start with `_` or `.`, and files that are
/// not Parquet, are passed over. A Delta Lake, Iceberg or Hudi table is refused.
///
/// The files are united by column name, in any case. A column that a file lacks is NULL there, and
/// one whose types differ takes the type that holds both. Folders named `column=value` add that
/// column: an integer, a date or a timestamp if every value is one, and else a string.
#[derive(Clone, Debug)]
pub struct ParquetTable {
    pub(super) root: PathBuf,
    groups: Arc<[FileGroup]>,
    schema: SchemaRef,
}

impl ParquetTable {
    /// Opens a file or a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let root = path.as_ref().to_owned();
        let (mut groups, mut by_decoding) = (Vec::<FileGroup>::new(), HashMap::new());
        let mut metadata = None;
        for path in files::list(&root)? {
            let input = Input::open(&path)?;
            let footer = int96::footer_with_units(&input)?;
            let schema = distribute(footer.schema.clone());
            metadata = Some(shared_metadata(
                metadata.as_ref().unwrap_or(&schema.metadata),
                &schema.metadata,
            ));
            let index =
                *by_decoding.entry(Arc::clone(&footer.decoding)).or_insert_with_key(|decoding| {
                    groups.push(FileGroup::new(Arc::clone(decoding), schema.fields().to_vec()));
                    groups.len() - 1
                });
            groups[index].add(&input, &footer, schema.fields())?;
        }
        let mut fields = unite_groups(&mut groups)?;
        add_partition_columns(&root, &groups, &mut fields)?;
        let schema = Arc::new(Schema::new_with_metadata(fields, metadata.unwrap_or_default()));
        Ok(Self { root, groups: groups.into(), schema })
    }

    /// The columns. A dictionary has the type of its values, and INT96 is in microseconds unless
    /// it has finer digits or the file names its Arrow types. A name that a file repeats gets `_1`, `_2` and so on.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// How many rows the footers say that it has.
    pub fn rows(&self) -> u64 {
        self.groups.iter().map(|group| group.rows).sum()
    }

    /// Its files, in groups that store the same columns in the same types.
    pub fn groups(&self) -> &[FileGroup] {
        &self.groups
    }

    /// The value that all rows of `file` have in a column that it does not store: its folder's, or
    /// NULL. `column` is a field of the table, in any layout of its type.
    pub fn constant(&self, file: &Path, column: &Field) -> Result<ArrayRef> {
        partitions::parse(self.folder_text(file, column.name()).as_deref(), column.data_type())
            .map_err(|error| {
                cannot_read(
                    file,
                    format_args!(
                        "its folder's \"{}\" is no {}: {error}",
                        column.name(),
                        column.data_type()
                    ),
                )
            })
    }

    fn folder_text(&self, file: &Path, column: &str) -> Option<String> {
        let is_own = |name: &str| {
            column_named(self.schema.fields(), name)
                .is_some_and(|at| self.schema.field(at).name() == column)
        };
        partitions::values(&self.root, file).find(|(name, _)| is_own(name))?.1
    }

    /// A folder's name has no type. So if `column` comes from folders alone, and cannot be compared
    /// with `other`, this gives it the type of `other`: a string, a boolean or a float, provided
    /// that every value is one.
    pub fn match_partition_type(&mut self, column: &str, other: &Field) {
        let Some((index, field)) = self.schema.column_with_name(column) else { return };
        if self.groups.iter().any(|group| group.position(index).is_some())
            || common_type(field, other).is_ok()
        {
            return;
        }
        let is_value: fn(&str) -> bool = match other.data_type() {
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => |_| true,
            DataType::Boolean => |text| text.to_lowercase().parse::<bool>().is_ok(),
            DataType::Float32 | DataType::Float64 => |text| text.parse::<f64>().is_ok(),
            _ => return,
        };
        let files = self.groups.iter().flat_map(FileGroup::files);
        if files.filter_map(|file| self.folder_text(file, column)).all(|text| is_value(&text)) {
            let mut fields = self.schema.fields().to_vec();
            fields[index] = Arc::new(Field::new(column, other.data_type().clone(), true));
            self.schema =
                Arc::new(Schema::new_with_metadata(fields, self.schema.metadata().clone()));
        }
    }
}

/// Unites the columns that the files store, and records each group's positions of them.
fn unite_groups(groups: &mut [FileGroup]) -> Result<Vec<FieldRef>> {
    // Names that differ in case are different columns only if one file has both.
    let mut cased = HashSet::new();
    for group in &*groups {
        let mut seen = HashSet::new();
        let names = group.fields.iter().map(|field| field.name().to_lowercase());
        cased.extend(names.filter(|name| !seen.insert(name.clone())));
    }
    let key = |field: &Field| match field.name().to_lowercase() {
        lowercase if cased.contains(&lowercase) => field.name().clone(),
        lowercase => lowercase,
    };

    let (mut fields, mut columns) = (Vec::<FieldRef>::new(), HashMap::new());
    for number in 0..groups.len() {
        let (earlier, [group, ..]) = groups.split_at_mut(number) else { break };
        for (position, field) in group.fields.iter().enumerate() {
            let column = *columns.entry(key(field)).or_insert_with(|| {
                fields.push(Arc::clone(field));
                fields.len() - 1
            });
            fields[column] = unite(&fields[column], field).ok_or_else(|| {
                let others = earlier
                    .iter()
                    .filter_map(|other| Some((other, &other.fields[other.position(column)?])));
                // If it conflicts only with the union of several files, name the last one.
                let culprit = others.clone().find(|(_, other)| unite(other, field).is_none());
                let (other, other_field) =
                    culprit.or(others.clone().next_back()).unwrap_or((group, field));
                conflict((&group.files()[0], field), (&other.files()[0], other_field))
            })?;
            group.positions.insert(column, position);
        }
    }
    for (column, field) in fields.iter_mut().enumerate() {
        if groups.iter().any(|group| group.position(column).is_none()) {
            *field = nullable(field);
        }
    }
    Ok(fields)
}

/// The column that a folder's `name` refers to: an exact match, or else one in another case.
fn column_named(fields: &[FieldRef], name: &str) -> Option<usize> {
    let lowercase = name.to_lowercase();
    (fields.iter().position(|field| field.name() == name))
        .or_else(|| fields.iter().position(|field| field.name().to_lowercase() == lowercase))
}

fn add_partition_columns(
    root: &Path,
    groups: &[FileGroup],
    fields: &mut Vec<FieldRef>,
) -> Result<()> {
    let stored_columns = fields.len();
    // Each value that a folder gives a column, with a file that has it.
    let mut values = Vec::new();
    let mut seen = HashSet::new();
    for (group, file) in
        groups.iter().flat_map(|group| group.files().iter().map(move |file| (group, file)))
    {
        for (name, value) in partitions::values(root, file) {
            let column = column_named(fields, &name).unwrap_or_else(|| {
                fields.push(Arc::new(Field::new(&name, DataType::Null, true)));
                fields.len() - 1
            });
            if group.position(column).is_none() && seen.insert((column, value.clone())) {
                values.push((column, value, file));
            }
        }
    }
    for (column, value, _) in &values {
        let known = &fields[*column];
        let own = Field::new(known.name(), partitions::infer_type(value.as_deref()), true);
        fields[*column] = match unite(known, &Arc::new(own.clone())) {
            Some(united) => united,
            None if *column < stored_columns => continue,
            None => Arc::new(own.with_data_type(DataType::Utf8)),
        };
    }
    for (column, value, file) in values {
        let field = &fields[column];
        if !partitions::is_exact(value.as_deref(), field.data_type()) {
            match groups.iter().find(|group| group.position(column).is_some()) {
                Some(other) => {
                    let own = Field::new(field.name(), DataType::Utf8, true);
                    return Err(conflict((file, &own), (&other.files()[0], field)));
                }
                None => fields[column] = Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            }
        }
    }
    Ok(())
}
