//! A flow of memweir's, seen as the output of one of DataFusion's nodes.
//!
//! A flow finds columns by name, and expands dictionaries. DataFusion finds them by position, and
//! its expressions need their exact types. So a flow's columns are named `name@position`, as in
//! `EXPLAIN`, and a [`Relation`] maps DataFusion's columns to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::arrow::compute::{and_kleene, concat, is_not_null, not, nullif};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{Result, not_impl_err};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::expressions::Column;
use futures::stream::BoxStream;
use memweir_operators::{Flow, Plan, cast_exactly, expanded_type};

use super::{Expr, PushedFilter, restore};
use crate::error::{to_arrow, to_datafusion, to_memweir};

pub(crate) struct Relation {
    flow: Flow,
    map: ColumnMap,
}

/// Turns a flow's batch into the batch that DataFusion expects.
#[derive(Clone)]
pub(super) struct ColumnMap {
    pub(super) schema: SchemaRef,
    /// The flow's column for each field.
    pub(super) columns: Vec<usize>,
}

impl ColumnMap {
    pub(super) fn of_all(schema: &SchemaRef) -> Self {
        Self { schema: Arc::clone(schema), columns: (0..schema.fields().len()).collect() }
    }

    /// A map for the evaluation of `exprs`. The columns that they do not read stay expanded.
    pub(super) fn for_reading<'a>(self, exprs: impl IntoIterator<Item = &'a Expr>) -> Self {
        let is_encoded = |field: &Field| expanded_type(field.data_type()) != *field.data_type();
        if !self.schema.fields().iter().any(|field| is_encoded(field)) {
            return self;
        }
        let read: Vec<_> =
            exprs.into_iter().flat_map(collect_columns).map(|it| it.index()).collect();
        let fields = self.schema.fields().iter().enumerate().map(|(at, field)| {
            match is_encoded(field) && !read.contains(&at) {
                true => Arc::new(Field::new(field.name(), expanded_type(field.data_type()), true)),
                false => Arc::clone(field),
            }
        });
        let schema =
            Schema::new_with_metadata(Fields::from_iter(fields), self.schema.metadata().clone());
        Self { schema: Arc::new(schema), ..self }
    }

    /// Gives several batches if the keys of a dictionary cannot number the values of all rows.
    pub(super) fn apply(&self, batch: &RecordBatch) -> Result<Vec<RecordBatch>> {
        let columns = self.columns.iter().map(|&at| batch.column(at));
        restore::batches(&self.schema, columns, batch.num_rows())
    }
}

/// One column of the type `plain`, from what `compute` gives for each of `pieces`.
pub(super) fn computed(
    pieces: &[RecordBatch],
    plain: &DataType,
    compute: impl Fn(&RecordBatch) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let parts = pieces.iter().map(|piece| Ok(cast_exactly(&compute(piece)?, plain)?));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

type Compute = Arc<dyn Fn(&RecordBatch) -> Result<ArrayRef> + Send + Sync>;

/// An operator's input column: one of a relation's columns, or an expression over them.
#[derive(Clone)]
pub(super) struct Term {
    /// The name in error messages.
    name: String,
    pub(super) data_type: DataType,
    is_nullable: bool,
    /// The position in the relation, if nothing has to be computed.
    column: Option<usize>,
    /// What `compute` evaluates.
    exprs: Vec<Expr>,
    compute: Compute,
}

impl Term {
    pub(super) fn of(expr: &Expr, input: &Schema) -> Result<Self> {
        let (column, computed) =
            (expr.downcast_ref::<Column>().map(Column::index), Arc::clone(expr));
        Ok(Self {
            name: column.map_or_else(|| expr.to_string(), |at| input.field(at).name().clone()),
            data_type: expr.data_type(input)?,
            is_nullable: expr.nullable(input)?,
            column,
            exprs: vec![Arc::clone(expr)],
            compute: Arc::new(move |batch| computed.evaluate(batch)?.into_array(batch.num_rows())),
        })
    }

    /// `expr` in the rows where `filter` is true, and NULL in the others, where it is not evaluated.
    pub(super) fn guarded(expr: &Expr, filter: &Expr, input: &Schema) -> Result<Self> {
        let term = Self::of(expr, input)?;
        let plain = expanded_type(&term.data_type);
        if matches!(plain, DataType::Union(..)) {
            return not_impl_err!("{plain} has no NULLs of its own");
        }
        let (data_type, exprs) = (plain.clone(), vec![Arc::clone(expr), Arc::clone(filter)]);
        let (expr, filter, cannot_fail) =
            (Arc::clone(expr), Arc::clone(filter), term.column.is_some());
        let compute = Arc::new(move |batch: &RecordBatch| {
            let kept = filter.evaluate(batch)?.into_array(batch.num_rows())?;
            let kept = as_boolean_array(&kept)?;
            let kept = and_kleene(kept, &is_not_null(kept)?)?;
            let values = match cannot_fail {
                true => expr.evaluate(batch)?,
                false => expr.evaluate_selection(batch, &kept)?,
            };
            let values = cast_exactly(&values.into_array(batch.num_rows())?, &plain)?;
            Ok(nullif(&values, &not(&kept)?)?)
        });
        Ok(Self { data_type, is_nullable: true, column: None, exprs, compute, ..term })
    }

    pub(super) fn column(at: usize, input: &Schema) -> Self {
        Self {
            name: input.field(at).name().clone(),
            data_type: input.field(at).data_type().clone(),
            is_nullable: input.field(at).is_nullable(),
            column: Some(at),
            exprs: vec![Arc::new(Column::new(input.field(at).name(), at))],
            compute: Arc::new(move |batch| Ok(Arc::clone(batch.column(at)))),
        }
    }

    /// Numbers rows in the order that they arrive.
    pub(super) fn row_numbers() -> Self {
        let next = AtomicU64::new(0);
        let compute = Arc::new(move |batch: &RecordBatch| {
            let rows = batch.num_rows() as u64;
            let first = next.fetch_add(rows, Ordering::Relaxed);
            Ok(Arc::new(UInt64Array::from_iter_values(first..first + rows)) as ArrayRef)
        });
        Self {
            name: "row number".to_owned(),
            data_type: DataType::UInt64,
            is_nullable: false,
            column: None,
            exprs: Vec::new(),
            compute,
        }
    }

    /// `convert` gets the term's values and their batch, whose other columns may be expanded. It may
    /// add NULLs only if the term is nullable.
    pub(super) fn converted(
        self,
        data_type: DataType,
        convert: impl Fn(ArrayRef, &RecordBatch) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let Self { name, is_nullable, exprs, compute, .. } = self;
        let compute = Arc::new(move |batch: &RecordBatch| convert(compute(batch)?, batch));
        Self { name, data_type, is_nullable, column: None, exprs, compute }
    }

    /// Takes the name and nullability of `field`.
    pub(super) fn named_as(self, field: &Field) -> Self {
        Self { name: field.name().clone(), is_nullable: field.is_nullable(), ..self }
    }
}

/// The name of a flow's column `at`. DataFusion allows duplicate names, and a flow does not.
pub(super) fn flow_name(name: &str, at: usize) -> String {
    format!("{name}@{at}")
}

/// A flow, and the position in it of each evaluated term.
pub(super) struct Evaluated {
    pub(super) flow: Flow,
    pub(super) columns: Vec<usize>,
}

impl Evaluated {
    /// The flow's name for the column of each term.
    pub(super) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|&at| self.flow.schema().field(at).name().clone()).collect()
    }

    /// Drops the flow's other columns, for an operator that stores all that it is given.
    pub(super) fn narrowed(self) -> Result<Self> {
        let names = self.names();
        let (kept, columns) = distinct(&names);
        if kept.len() == self.flow.schema().fields().len() {
            return Ok(self);
        }
        Ok(Self { flow: self.flow.select(&kept).map_err(to_datafusion)?, columns })
    }
}

/// The distinct `names`, and the index of each name among them.
pub(super) fn distinct(names: &[String]) -> (Vec<&str>, Vec<usize>) {
    let mut distinct = Vec::new();
    let places = names.iter().map(|name| place_in(&mut distinct, name.as_str())).collect();
    (distinct, places)
}

/// The index of `item` in `list`. A new item is appended.
pub(super) fn place_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl Relation {
    /// The flow must not have two columns of one name.
    pub(super) fn new(flow: Flow, schema: &SchemaRef, columns: Vec<usize>) -> Self {
        Self { flow, map: ColumnMap { schema: Arc::clone(schema), columns } }
    }

    pub(super) fn read(
        plan: &Plan,
        schema: SchemaRef,
        streams: Vec<BoxStream<'static, Result<RecordBatch, memweir::Error>>>,
    ) -> Self {
        let numbered = schema.fields().iter().enumerate().map(|(at, field)| {
            Field::new(flow_name(field.name(), at), field.data_type().clone(), field.is_nullable())
        });
        let flow = plan.streams(Arc::new(Schema::new(numbered.collect::<Vec<_>>())), streams);
        Self::new(flow, &schema, ColumnMap::of_all(&schema).columns)
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        &self.map.schema
    }

    pub(super) fn into_parts(self) -> (Flow, ColumnMap) {
        (self.flow, self.map)
    }

    pub(super) fn apply_filters(mut self, filters: &[PushedFilter]) -> Result<Self> {
        let (schema, mut by_rows) = (Arc::clone(self.flow.schema()), Vec::new());
        for PushedFilter { column, filter, by_whole_keys, .. } in filters {
            let name = schema.field(self.map.columns[*column]).name().as_str();
            if *by_whole_keys {
                let flow = self.flow.apply_runtime_filter_to_whole_keys(name, filter);
                self.flow = flow.map_err(to_datafusion)?;
            } else {
                by_rows.push((name, filter));
            }
        }
        self.flow = self.flow.apply_runtime_filters(&by_rows).map_err(to_datafusion)?;
        Ok(self)
    }

    pub(super) fn coalesce(self) -> Self {
        Self { flow: self.flow.coalesce(), ..self }
    }

    /// Adds an operator only if some term has to be computed.
    pub(super) fn evaluate(self, terms: Vec<Term>) -> Evaluated {
        let Self { flow, map } = self;
        let present = terms.iter().map(|term| term.column.map(|column| map.columns[column]));
        if let Some(columns) = present.collect() {
            return Evaluated { flow, columns };
        }
        // A column that is wanted twice is carried once.
        let (mut distinct, mut columns) = (Vec::<Term>::new(), Vec::new());
        for term in terms {
            let known =
                term.column.and_then(|_| distinct.iter().position(|t| t.column == term.column));
            columns.push(known.unwrap_or(distinct.len()));
            distinct.extend(known.is_none().then_some(term));
        }
        let fields = distinct.iter().enumerate().map(|(at, term)| {
            let plain = expanded_type(&term.data_type);
            // A dictionary may have NULL among its values, whatever its field says.
            let is_nullable = term.is_nullable || plain != term.data_type;
            Field::new(flow_name(&term.name, at), plain, is_nullable)
        });
        let fields = Fields::from_iter(fields);
        let evaluated = distinct.iter().filter(|term| term.column.is_none());
        let map = map.for_reading(evaluated.flat_map(|term| &term.exprs));
        let flow = flow.map("expressions", fields.clone(), move |batch| {
            let pieces = map.apply(batch).map_err(to_arrow)?;
            let columns = distinct.iter().zip(&fields).map(|(term, field)| match term.column {
                Some(at) => cast_exactly(batch.column(map.columns[at]), field.data_type()),
                None => computed(&pieces, field.data_type(), &*term.compute).map_err(to_arrow),
            });
            columns.collect()
        });
        Evaluated { flow, columns }
    }

    /// Ends the flow, and gives each of its batches to `consume` as DataFusion's.
    pub(super) fn for_each<F: Future<Output = ()> + Send>(
        self,
        consume: impl Fn(RecordBatch) -> F + Send + Sync + 'static,
    ) {
        let Self { flow, map } = self;
        flow.for_each(move |batch| {
            let pieces = map.apply(&batch).map_err(to_memweir);
            let sends = pieces.map(|pieces| pieces.into_iter().map(&consume).collect::<Vec<_>>());
            async {
                for send in sends? {
                    send.await;
                }
                Ok(())
            }
        });
    }
}
