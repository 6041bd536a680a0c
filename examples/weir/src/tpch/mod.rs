//! Queries on TPC-H data, composed from the general operators.

pub mod generate;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use clap::ValueEnum;
use memweir_operators::Aggregate::{Count, CountRows, Max, Sum};
use memweir_operators::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, Scalar, StringArray,
};
use memweir_operators::arrow::compute::kernels::{cmp, comparison, numeric};
use memweir_operators::arrow::compute::{CastOptions, cast_with_options};
use memweir_operators::arrow::datatypes::{DataType, Field};
use memweir_operators::arrow::error::ArrowError;
use memweir_operators::{Flow, Join, JoinType, OperatorError, ParquetTable, Plan, SortKey};

type Result<T, E = OperatorError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Query {
    /// The 100 largest orders since 1995: a join, an aggregation and top-N
    #[default]
    TopOrders,
    /// Group the line items by their comment
    Agg,
    /// Join the line items with their orders' comments
    Join,
    /// Sort the line items by ship date
    Sort,
    /// TPC-H query 13
    Q13,
    /// TPC-H query 18
    Q18,
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Table {
    Lineitem,
    Orders,
    Customer,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Lineitem => "lineitem",
            Self::Orders => "orders",
            Self::Customer => "customer",
        }
    }
}

/// The tables that one query reads.
pub struct Tables(Vec<(Table, ParquetTable)>);

impl Tables {
    /// Each is `NAME.parquet` in `folder`, or a folder `NAME` of parts.
    pub fn open(folder: &Path, query: Query) -> Result<Self> {
        let open = |&table: &Table| {
            let (file, parts) =
                (folder.join(table.name()).with_extension("parquet"), folder.join(table.name()));
            Ok((
                table,
                ParquetTable::open(if !file.exists() && parts.is_dir() { parts } else { file })?,
            ))
        };
        query.tables().iter().map(open).collect::<Result<_>>().map(Self)
    }

    fn scan(&self, plan: &Plan, table: Table, columns: &[&str]) -> Result<Flow> {
        let opened = self.0.iter().find(|(opened, _)| *opened == table);
        plan.scan(
            &opened
                .ok_or(OperatorError::InvalidPlan("the query reads a table that it does not list"))?
                .1,
            columns,
        )
    }
}

impl Query {
    pub fn tables(self) -> &'static [Table] {
        match self {
            Self::Agg | Self::Sort => &[Table::Lineitem],
            Self::TopOrders | Self::Join => &[Table::Lineitem, Table::Orders],
            Self::Q13 => &[Table::Orders, Table::Customer],
            Self::Q18 => &[Table::Lineitem, Table::Orders, Table::Customer],
        }
    }

    pub fn compose(self, plan: &Plan, tables: &Tables) -> Result<Flow> {
        let scan = |table, columns: &[&str]| tables.scan(plan, table, columns);
        match self {
            Self::TopOrders => top_orders(scan),
            Self::Agg => scan(Table::Lineitem, &["l_comment", "l_quantity"])?
                .aggregate(&["l_comment"], &[CountRows, Sum("l_quantity".into())])?
                .rename(&["l_comment", "c", "q"])?
                .aggregate(&[], &[CountRows, Max("c".into()), Sum("q".into())]),
            Self::Join => join(scan),
            Self::Sort => {
                scan(Table::Lineitem, &["l_shipdate", "l_orderkey", "l_linenumber", "l_comment"])?
                    .sort(&["l_shipdate", "l_orderkey", "l_linenumber"].map(SortKey::ascending))
            }
            Self::Q13 => q13(scan),
            Self::Q18 => q18(scan),
        }
    }
}

fn cast(column: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() })
}

type Comparison =
    fn(&dyn arrow::array::Datum, &dyn arrow::array::Datum) -> Result<BooleanArray, ArrowError>;

/// Keeps the rows where `compare(column, literal)` holds. `literal` is cast to the column's type.
fn filter(flow: Flow, column: &str, compare: Comparison, literal: &str) -> Result<Flow> {
    let (index, field) = (flow.schema().index_of(column)?, flow.schema().field_with_name(column)?);
    let literal = Scalar::new(cast(&StringArray::from(vec![literal]), field.data_type())?);
    Ok(flow.filter(move |batch| compare(batch.column(index), &literal)))
}

fn top_orders(scan: impl Fn(Table, &[&str]) -> Result<Flow>) -> Result<Flow> {
    let orders = filter(
        scan(Table::Orders, &["o_orderkey", "o_orderdate"])?,
        "o_orderdate",
        cmp::gt_eq,
        "1995-01-01",
    )?;
    let items = ["l_orderkey", "l_quantity"];
    scan(Table::Lineitem, &items)?
        .join(
            orders,
            &Join::new(JoinType::Inner, &[("l_orderkey", "o_orderkey")]).keeping(&items, &[]),
        )?
        .aggregate(&["l_orderkey"], &[Sum("l_quantity".into())])?
        .top_n(&[SortKey::descending("sum_l_quantity"), SortKey::ascending("l_orderkey")], 100)
}

fn join(scan: impl Fn(Table, &[&str]) -> Result<Flow>) -> Result<Flow> {
    let on = Join::new(JoinType::Inner, &[("l_orderkey", "o_orderkey")])
        .keeping(&["l_linenumber"], &["o_comment"]);
    let orders = scan(Table::Orders, &["o_orderkey", "o_comment"])?;
    let joined = scan(Table::Lineitem, &["l_orderkey", "l_linenumber"])?.join(orders, &on)?;
    let fields =
        vec![joined.schema().field(1).clone(), Field::new("length", DataType::Int64, true)];
    let with_length = |batch: &RecordBatch| {
        let lengths = character_counts(batch.column(1))?;
        Ok(vec![
            Arc::clone(batch.column(1)),
            numeric::add(&lengths, &cast(batch.column(0), &DataType::Int64)?)?,
        ])
    };
    joined
        .map("length", fields, with_length)
        .aggregate(&[], &[CountRows, Max("o_comment".into()), Sum("length".into())])
}

/// SQL's `length`. Arrow's counts bytes.
fn character_counts(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let views = cast(column, &DataType::Utf8View)?;
    let texts = views.as_string_view();
    // A view holds a short string itself. Checking whole buffers is faster than string by string,
    // unless they are those of a whole table.
    let buffer_bytes: usize = texts.data_buffers().iter().map(|bytes| bytes.len()).sum();
    let is_ascii = |view: &u128| *view as u32 > 12 || view.to_le_bytes().is_ascii();
    let all_ascii = buffer_bytes <= 256 * texts.len()
        && texts.views().iter().all(is_ascii)
        && texts.data_buffers().iter().all(|bytes| bytes.is_ascii());
    let counts = match all_ascii {
        true => texts.lengths().map(i64::from).collect(),
        false => {
            texts.iter().map(|text| text.map_or(0, |text| text.chars().count() as i64)).collect()
        }
    };
    Ok(Arc::new(Int64Array::new(counts, texts.nulls().cloned())))
}

fn q13(scan: impl Fn(Table, &[&str]) -> Result<Flow>) -> Result<Flow> {
    let orders = scan(Table::Orders, &["o_orderkey", "o_custkey", "o_comment"])?;
    let on = Join::new(JoinType::Right, &[("o_custkey", "c_custkey")])
        .keeping(&["o_orderkey"], &["c_custkey"]);
    filter(orders, "o_comment", comparison::nlike, "%special%requests%")?
        .join(scan(Table::Customer, &["c_custkey"])?, &on)?
        .aggregate(&["c_custkey"], &[Count("o_orderkey".into())])?
        .aggregate(&["count_o_orderkey"], &[CountRows])?
        .rename(&["c_count", "custdist"])?
        .sort(&["custdist", "c_count"].map(SortKey::descending))
}

fn q18(scan: impl Fn(Table, &[&str]) -> Result<Flow>) -> Result<Flow> {
    let quantity = [Sum("l_quantity".into())];
    let [items, items_again] = scan(Table::Lineitem, &["l_orderkey", "l_quantity"])?.share()?;
    let large =
        filter(items.aggregate(&["l_orderkey"], &quantity)?, "sum_l_quantity", cmp::gt, "300")?;
    let orders = scan(Table::Orders, &["o_orderkey", "o_custkey", "o_orderdate", "o_totalprice"])?
        .join(large, &Join::new(JoinType::Semi, &[("o_orderkey", "l_orderkey")]))?;
    let customers = scan(Table::Customer, &["c_custkey", "c_name"])?
        .join(orders, &Join::new(JoinType::Inner, &[("c_custkey", "o_custkey")]))?;
    let keys = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice"];
    items_again
        .join(
            customers,
            &Join::new(JoinType::Inner, &[("l_orderkey", "o_orderkey")])
                .keeping(&["l_quantity"], &keys),
        )?
        .aggregate(&keys, &quantity)?
        .top_n(&[SortKey::descending("o_totalprice"), SortKey::ascending("o_orderdate")], 100)
}
