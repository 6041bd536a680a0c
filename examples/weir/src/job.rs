//! A command with its inputs open, from which plans can be built.

use anyhow::{Result, bail};
use memweir_operators::{Aggregate, Flow, Join, JoinType, OperatorError, ParquetTable, Plan};

use crate::args::{Command, usage_error};
use crate::{columns, tpch};

type Compose = Box<dyn Fn(&Plan) -> Result<Flow, OperatorError> + Send + Sync>;

pub struct Job {
    pub label: String,
    pub copies: usize,
    /// How many rows are printed when there is no output file.
    pub shown_rows: usize,
    pub compose: Compose,
}

fn scan_all(plan: &Plan, table: &ParquetTable) -> Result<Flow, OperatorError> {
    plan.scan(table, &table.schema().fields().iter().map(|field| field.name()).collect::<Vec<_>>())
}

fn names(columns: &[String]) -> Vec<&str> {
    columns.iter().map(String::as_str).collect()
}

fn match_key_type(table: &mut ParquetTable, key: &str, other: &ParquetTable, other_key: &str) {
    if let Ok(field) = other.schema().field_with_name(other_key) {
        table.match_partition_type(key, field);
    }
}

impl Job {
    pub fn open(command: Command) -> Result<Self> {
        let single = |label: &str, compose: Compose| Self {
            label: label.to_owned(),
            copies: 1,
            shown_rows: 20,
            compose,
        };
        Ok(match command {
            Command::Tpch { query, scale, data, copies } => {
                let folder =
                    data.map_or_else(|| tpch::generate::ensure(scale, query.tables()), Ok)?;
                let tables = tpch::Tables::open(&folder, query)?;
                let shown_rows = if query == tpch::Query::Sort { 20 } else { 100 };
                Self {
                    label: query.to_string(),
                    copies: copies.into(),
                    shown_rows,
                    compose: Box::new(move |plan| query.compose(plan, &tables)),
                }
            }
            Command::Sort { input, by } => {
                let table = ParquetTable::open(input)?;
                let by = columns::sort_keys("--by", &by, table.schema())?;
                single("sort", Box::new(move |plan| scan_all(plan, &table)?.sort(&by)))
            }
            Command::Group { input, by, agg } => {
                let table = ParquetTable::open(input)?;
                let by = columns::names("--by", &by, table.schema())?;
                let agg = columns::aggregates("--agg", &agg, table.schema())?;
                let compose = move |plan: &Plan| {
                    let mut columns = names(&by);
                    columns.extend(agg.iter().filter_map(Aggregate::column));
                    columns.sort_unstable();
                    columns.dedup();
                    plan.scan(&table, &columns)?.aggregate(&names(&by), &agg)
                };
                single("group", Box::new(compose))
            }
            Command::Join { left, right, on, kind } => {
                let (mut left, mut right, join_type) =
                    (ParquetTable::open(left)?, ParquetTable::open(right)?, JoinType::from(kind));
                let on = columns::pairs("--on", &on, [left.schema(), right.schema()])?;
                if join_type == JoinType::NotIn && on.len() > 1 {
                    bail!(usage_error("--type not-in takes one key in --on"));
                }
                for (left_key, right_key) in &on {
                    match_key_type(&mut left, left_key, &right, right_key);
                    match_key_type(&mut right, right_key, &left, left_key);
                }
                let compose = move |plan: &Plan| {
                    let mut keys: Vec<_> = on.iter().map(|(_, key)| key).collect();
                    keys.sort_unstable();
                    keys.dedup();
                    let build = if join_type.gives_pairs() {
                        scan_all(plan, &right)?
                    } else {
                        plan.scan(&right, &keys)?
                    };
                    scan_all(plan, &left)?.join(build, &Join::new(join_type, &on))
                };
                single("join", Box::new(compose))
            }
            Command::Window { input, partition_by, order_by, functions } => {
                let table = ParquetTable::open(input)?;
                let partition_by = columns::names("--partition-by", &partition_by, table.schema())?;
                let order_by = columns::sort_keys("--order-by", &order_by, table.schema())?;
                let functions = columns::window_functions("--fn", &functions, table.schema())?;
                single(
                    "window",
                    Box::new(move |plan| {
                        scan_all(plan, &table)?.window(&names(&partition_by), &order_by, &functions)
                    }),
                )
            }
            Command::Generate(_) => bail!("generating data is no query"),
        })
    }
}
