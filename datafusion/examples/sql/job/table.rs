//! A file or a folder as DataFusion's table, with the columns that `weir` finds in it.
//!
//! Each group of files is scanned in its own types, so that its statistics prune as they should.
//! Where the groups differ, the table is a view that converts and unites them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::catalog::TableProvider;
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::datasource::physical_plan::parquet::transform_schema_to_view;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, Union, Volatility, cast, create_udf,
    ident,
};
use memweir_operators::ParquetTable;
use memweir_operators::parquet::convert;

use super::scan::GroupScan;

pub fn provider(table: &ParquetTable) -> Result<Arc<dyn TableProvider>> {
    let schema = transform_schema_to_view(table.schema());
    let mut parts = Vec::new();
    for group in 0..table.groups().len() {
        let scan = Arc::new(GroupScan::new(table, group, &schema));
        if table.groups().len() == 1 && scan.schema().fields() == schema.fields() {
            return Ok(scan);
        }
        let fields = schema.fields().iter().enumerate();
        let columns: Vec<_> =
            fields.map(|(column, field)| converted(scan.field(column), field)).collect();
        let part = LogicalPlanBuilder::scan("files", provider_as_source(scan), None)?;
        parts.push(Arc::new(part.project(columns)?.build()?));
    }
    let plan = match &parts[..] {
        [only] => LogicalPlan::clone(only),
        _ => LogicalPlan::Union(Union::try_new(parts)?),
    };
    Ok(Arc::new(ViewTable::new(plan, None)))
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
    value.alias_with_metadata(to.name(), Some(FieldMetadata::from(to)))
}
