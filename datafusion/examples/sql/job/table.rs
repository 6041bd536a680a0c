//! A file or a folder as DataFusion's table, with the columns that `weir` finds in it.
//!
//! Each group of files is scanned in its own types, so that its statistics prune as they should.
//! The table is a view that converts and unites the groups.
//!
//! The query does not see the columns' metadata, because DataFusion refuses some plans that mix
//! fields with and without it. [`describe`] finds the result's afterwards.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, TableReference, exec_datafusion_err};
use datafusion::datasource::physical_plan::parquet::transform_schema_to_view;
use datafusion::datasource::{ViewTable, provider_as_source, source_as_provider};
use datafusion::logical_expr::{
    ColumnarValue, EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder, Projection, Union,
    Volatility, cast, create_udf, ident,
};
use memweir_operators::ParquetTable;
use memweir_operators::parquet::convert;

use super::scan::GroupScan;

pub fn view(name: &TableReference, table: &ParquetTable) -> Result<ViewTable> {
    let schema = transform_schema_to_view(table.schema());
    let mut parts = Vec::new();
    for group in 0..table.groups().len() {
        let scan = Arc::new(GroupScan::new(table, group, &schema));
        let fields = schema.fields().iter().enumerate();
        let columns: Vec<_> =
            fields.map(|(column, field)| converted(scan.field(column), field)).collect();
        let part = LogicalPlanBuilder::scan(name.clone(), provider_as_source(scan), None)?;
        parts.push(Arc::new(part.project(columns)?.build()?));
    }
    let plan = match &parts[..] {
        [only] => LogicalPlan::clone(only),
        _ => LogicalPlan::Union(Union::try_new(parts)?),
    };
    Ok(ViewTable::new(plan, None))
}

fn converted(from: &Field, to: &Field) -> Expr {
    let (column, types) = (ident(from.name()), [from.data_type(), to.data_type()]);
    let value = if types[0] == types[1] {
        column
    } else if types.into_iter().all(DataType::is_integer) {
        // DataFusion prunes through its own cast, but other casts of its can round.
        cast(column, to.data_type().clone())
    } else {
        let field = to.clone();
        let function = Arc::new(move |arguments: &[ColumnarValue]| {
            let (name, data_type) = (field.name(), field.data_type());
            let column = convert(&ColumnarValue::values_to_arrays(arguments)?[0], data_type);
            column.map(ColumnarValue::Array).map_err(|error| {
                exec_datafusion_err!("column \"{name}\" does not fit {data_type}, the type that the files have together ({error})")
            })
        });
        let (from, to) = (types[0].clone(), types[1].clone());
        create_udf("convert", vec![from], to, Volatility::Immutable, function).call(vec![column])
    };
    if from.name() == to.name() && types[0] == types[1] { value } else { value.alias(to.name()) }
}

/// `result`, which `plan` gives, with the metadata of the tables' columns that reach it. A column
/// keeps its logical type and its pandas type that way.
pub fn describe(plan: LogicalPlan, result: &Schema) -> Result<Schema> {
    let described = plan.transform_up(|node| {
        Ok(Transformed::yes(match node {
            LogicalPlan::Projection(part) if let Some(schema) = with_metadata(&part)? => {
                LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema })
            }
            LogicalPlan::Union(union) => {
                LogicalPlan::Union(Union::try_new_with_loose_types(union.inputs)?)
            }
            // A node that refuses the metadata gives none.
            node => node.clone().recompute_schema().unwrap_or(node),
        }))
    })?;
    let fields = result.fields().iter().zip(described.data.schema().fields());
    let fields = fields
        .map(|(field, described)| Field::clone(field).with_metadata(described.metadata().clone()));
    Ok(Schema::new(fields.collect::<Vec<_>>()))
}

/// The schema of `part` with its table's metadata, if it is a part of a [`view`].
fn with_metadata(part: &Projection) -> Result<Option<Arc<DFSchema>>> {
    let LogicalPlan::TableScan(scan) = &*part.input else { return Ok(None) };
    let provider = source_as_provider(&scan.source)?;
    let Some(scan) = provider.downcast_ref::<GroupScan>() else { return Ok(None) };
    let fields =
        part.schema.iter().zip(scan.table.schema().fields()).map(|((table, field), own)| {
            (table.cloned(), Arc::new(Field::clone(field).with_metadata(own.metadata().clone())))
        });
    Ok(Some(Arc::new(DFSchema::new_with_metadata(fields.collect(), HashMap::new())?)))
}
