//! A command with its inputs open, from which plans can be built.

use anyhow::{Result, bail};
use memweir_operators::{Aggregate, Flow, Join, JoinType, OperatorError, ParquetTable, Plan};

use crate::args::Command;
use crate::tpch;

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
                single("sort", Box::new(move |plan| scan_all(plan, &table)?.sort(&by)))
            }
            Command::Group { input, by, agg } => {
                let table = ParquetTable::open(input)?;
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
                let (left, right, join_type) =
                    (ParquetTable::open(left)?, ParquetTable::open(right)?, JoinType::from(kind));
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
