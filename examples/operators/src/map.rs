//! Operators that take one batch at a time and keep nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;

use crate::batches::{KnownBytes, Slicer};
use crate::error::{OperatorError, Result, column_indices};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{live_bytes, make_batch, send_pieces};

impl Flow {
    /// Replaces each batch by the columns that `compute` makes of it, which must match `fields`.
    ///
    /// `compute` sees each row once, in slices that a [`Slicer`] sizes by what it allocates.
    pub fn map(
        self,
        label: &str,
        fields: impl Into<arrow::datatypes::Fields>,
        compute: impl Fn(&RecordBatch) -> Result<Vec<ArrayRef>, ArrowError> + Send + Sync + 'static,
    ) -> Flow {
        let schema = Arc::new(Schema::new(fields));
        let output = Arc::clone(&schema);
        let mapped = self.transform_slices(label, schema, None, move |batch| {
            make_batch(&output, compute(batch)?, batch.num_rows())
        });
        mapped.expand_encodings()
    }

    /// Replaces each batch by the pieces that `expand` makes of it, one at a time. Each must match
    /// `fields`, have a column, and be no larger than a batch or its input.
    pub fn flat_map<Pieces>(
        self,
        label: &str,
        fields: impl Into<arrow::datatypes::Fields>,
        expand: impl Fn(&RecordBatch) -> Pieces + Send + Sync + 'static,
    ) -> Flow
    where
        Pieces: Iterator<Item = Result<Vec<ArrayRef>, ArrowError>> + Send + 'static,
    {
        let (resources, schema) = (self.resources(), Arc::new(Schema::new(fields)));
        let shared = Arc::new((expand, Arc::clone(&schema)));
        let step = Step::new(label, 2 * resources.batch_bytes(), 0, move |context| {
            let shared = Arc::clone(&shared);
            Operator::new(&context.clone(), async move |mut port: Port| {
                let (expand, schema) = &*shared;
                while let Some(batch) = port.recv().await {
                    let (mut pieces, bytes) = (expand(&batch), live_bytes(batch.columns()));
                    loop {
                        let room = context.reserve(|| bytes).await?;
                        let Some(columns) = pieces.next() else { break };
                        let piece = columns.and_then(|it| RecordBatch::try_new(schema.clone(), it));
                        drop(room);
                        send_pieces(&mut port, piece.map_err(OperatorError::Arrow)?, &resources)
                            .await;
                    }
                }
                Ok(())
            })
        });
        self.then(schema, step).expand_encodings()
    }

    /// Keeps the rows for which `predicate` is true. It gets slices, as in [`map`](Self::map).
    pub fn filter(
        self,
        predicate: impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + Send + Sync + 'static,
    ) -> Flow {
        let schema = Arc::clone(&self.schema);
        self.transform_slices("filter", schema, None, move |batch| {
            Ok(filter_record_batch(batch, &predicate(batch)?)?)
        })
    }

    /// Cuts batches by the bytes that a later operator is known to take for each row. A row whose
    /// bytes cannot be reserved fails the query here, before they are allocated.
    pub fn cut_by(self, known_bytes: KnownBytes) -> Flow {
        let schema = Arc::clone(&self.schema);
        self.transform_slices("cut", schema, Some(known_bytes), |batch| Ok(batch.clone()))
    }

    /// Shows each batch to `look`, and passes it on. Drivers call it side by side. The last one to
    /// reach the end of its input calls it once more, with `None`.
    pub fn inspect(
        self,
        label: &str,
        look: impl Fn(Option<&RecordBatch>) -> Result<(), ArrowError> + Send + Sync + 'static,
    ) -> Flow {
        let (schema, shared) =
            (Arc::clone(&self.schema), Arc::new((look, AtomicUsize::new(self.drivers()))));
        let step = Step::new(label, 0, 0, move |context| {
            let shared = Arc::clone(&shared);
            Operator::new(&context, async move |mut port: Port| {
                let (look, running) = &*shared;
                while let Some(batch) = port.recv().await {
                    look(Some(&batch)).map_err(OperatorError::Arrow)?;
                    port.send(batch).await;
                }
                if running.fetch_sub(1, Ordering::AcqRel) == 1 {
                    look(None).map_err(OperatorError::Arrow)?;
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }

    /// Keeps these columns, in this order.
    pub fn select(self, columns: &[impl AsRef<str>]) -> Result<Flow> {
        let indices = column_indices(&self.schema, columns)?;
        self.select_indices(indices)
    }

    /// Gives the columns these names, in order.
    pub fn rename(self, names: &[&str]) -> Result<Flow> {
        if names.len() != self.schema.fields().len() {
            return Err(OperatorError::InvalidPlan("there must be one new name for each column"));
        }
        let fields = self
            .schema
            .fields()
            .iter()
            .zip(names)
            .map(|(field, &name)| field.as_ref().clone().with_name(name));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(self.cast_to("rename", schema))
    }

    pub(crate) fn select_indices(self, indices: Vec<usize>) -> Result<Flow> {
        let schema = Arc::new(self.schema.project(&indices)?);
        Ok(self.transform("select", schema, move |batch| Ok(vec![batch.project(&indices)?])))
    }

    /// For a `transform` that may allocate any multiple of its input.
    fn transform_slices(
        self,
        label: &str,
        schema: SchemaRef,
        known_bytes: Option<KnownBytes>,
        transform: impl Fn(&RecordBatch) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> Flow {
        let (resources, transform) = (self.resources(), Arc::new(transform));
        let minimum_bytes = 2 * resources.batch_bytes();
        let step = Step::new(label, minimum_bytes, 0, move |context| {
            let transform = Arc::clone(&transform);
            let mut slicer = Slicer::new(minimum_bytes, known_bytes.clone());
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(batch) = port.recv().await {
                    slicer.start(batch);
                    while let Some(slice) = slicer.next_slice(context.tracker()) {
                        let room = context.reserve(|| slice.bytes).await?;
                        let compute = async { transform(&slice.batch) };
                        let output = slicer.measure(&slice, context.tracker(), compute).await?;
                        drop((room, slice));
                        send_pieces(&mut port, output, &resources).await;
                    }
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }

    /// For a `transform` that allocates about as much as its input.
    pub(crate) fn transform(
        self,
        label: &str,
        schema: SchemaRef,
        transform: impl Fn(&RecordBatch) -> Result<Vec<RecordBatch>> + Send + Sync + 'static,
    ) -> Flow {
        let (resources, transform) = (self.resources(), Arc::new(transform));
        let step = Step::new(label, 2 * resources.batch_bytes(), 0, move |context| {
            let transform = Arc::clone(&transform);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(batch) = port.recv().await {
                    let room = context.reserve(|| live_bytes(batch.columns())).await?;
                    let outputs = transform(&batch)?;
                    drop((room, batch));
                    for output in outputs {
                        send_pieces(&mut port, output, &resources).await;
                    }
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }

    /// Replaces dictionary and run-end columns by their values, if there are any.
    pub(crate) fn expand_encodings(self) -> Flow {
        let fields: Vec<FieldRef> = self.schema.fields().iter().map(expanded).collect();
        if fields == **self.schema.fields() {
            return self;
        }
        self.cast_to("expand", Arc::new(Schema::new(fields)))
    }

    pub(crate) fn cast_to(self, label: &str, schema: SchemaRef) -> Flow {
        let output = Arc::clone(&schema);
        self.transform(label, schema, move |batch| Ok(vec![cast_batch(batch, &output)?]))
    }
}

pub(crate) fn cast_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns =
        columns.map(|(column, field)| crate::rows::cast_exactly(column, field.data_type()));
    make_batch(
        schema,
        columns.collect::<Result<_, _>>().map_err(OperatorError::Arrow)?,
        batch.num_rows(),
    )
}

/// The field with each dictionary and run-end encoding in it replaced by its values.
///
/// Rows of many batches meet after a spill, and their values need not fit one dictionary's keys.
pub(crate) fn expanded(field: &FieldRef) -> FieldRef {
    let values = match field.data_type() {
        DataType::Dictionary(_, values) => (**values).clone(),
        DataType::RunEndEncoded(_, values) => values.data_type().clone(),
        _ => return map_children(field, &mut expanded),
    };
    // A null among the values is not counted among the column's own.
    expanded(&Arc::new(
        Field::new(field.name(), values, true).with_metadata(field.metadata().clone()),
    ))
}

/// The field with `change` applied to those directly inside it.
pub(crate) fn map_children(
    field: &FieldRef,
    change: &mut dyn FnMut(&FieldRef) -> FieldRef,
) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::List(item) => DataType::List(change(item)),
        DataType::LargeList(item) => DataType::LargeList(change(item)),
        DataType::ListView(item) => DataType::ListView(change(item)),
        DataType::LargeListView(item) => DataType::LargeListView(change(item)),
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(change(item), *length),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(change).collect()),
        DataType::Map(entries, is_sorted) => DataType::Map(with_keys(change(entries)), *is_sorted),
        DataType::Union(fields, mode) => {
            DataType::Union(fields.iter().map(|(id, child)| (id, change(child))).collect(), *mode)
        }
        _ => return Arc::clone(field),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// A map's `entries`, whose keys are never null.
fn with_keys(entries: FieldRef) -> FieldRef {
    let mut is_key = true;
    map_children(&entries, &mut |child| {
        let is_nullable = !std::mem::take(&mut is_key) && child.is_nullable();
        Arc::new(child.as_ref().clone().with_nullable(is_nullable))
    })
}
