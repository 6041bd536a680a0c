//! Reads the query, registers the tables that it names, and delivers its result.

mod footers;
pub mod os;
mod scan;
mod table;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::arrow::util::pretty::pretty_format_batches_with_schema;
use datafusion::common::TableReference;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::ast::Statement as Sql;
use futures::TryStreamExt;
use memweir::error::Printable;
use memweir::{Bytes, Runtime};
use memweir_operators::ParquetTable;
use memweir_operators::parquet::ParquetWriter;

const PRINTED_ROWS: usize = 40;

/// The writer holds a whole row group.
const ROW_GROUP_BYTES: usize = 4 << 20;

pub struct Job {
    /// One query, and any statements around it, such as those that make a view and drop it.
    statements: Vec<Statement>,
    tables: BTreeMap<String, PathBuf>,
    /// Where the writer of the result reserves memory for a long row.
    pub runtime: Option<Runtime>,
    /// The planner's code is unloaded after its last use. No other session may plan meanwhile.
    pub unloads_code: bool,
}

#[derive(Clone, Copy)]
pub enum Output<'a> {
    File(&'a Path),
    Print,
    Discard,
}

fn gives_result(statement: &Statement) -> bool {
    matches!(statement, Statement::Explain(_))
        || matches!(statement, Statement::Statement(sql) if matches!(**sql, Sql::Query(_)))
}

impl Job {
    pub fn open(data: &Path, query: &Path) -> Result<Self> {
        let bytes = fs::read(query).with_context(|| format!("cannot read {}", query.display()))?;
        // A byte order mark selects UTF-16, and is removed.
        let (sql, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_damaged, "{} is not UTF-8 text", query.display());
        // To the parser, only a line feed ends a comment.
        let sql = sql.replace("\r\n", "\n").replace('\r', "\n");
        let statements = Vec::from(DFParser::parse_sql(&sql)?);
        let queries = statements.iter().filter(|statement| gives_result(statement)).count();
        ensure!(queries == 1, "{} must hold one query, and holds {queries}", query.display());

        let tables =
            list_tables(data).with_context(|| format!("cannot read {}", data.display()))?;
        Ok(Self { statements, tables, runtime: None, unloads_code: false })
    }

    /// Returns how many rows the result has.
    pub async fn run(&self, context: SessionContext, output: Output<'_>) -> Result<usize> {
        let mut rows = 0;
        for (at, statement) in self.statements.iter().enumerate() {
            let unknown = self.register_tables(&context, statement).await?;
            let plan = context.state().statement_to_plan(statement.clone()).await;
            let plan = plan.map_err(|error| match unknown {
                true => {
                    anyhow!("{error}; the tables are: {:?}", Vec::from_iter(self.tables.keys()))
                }
                false => error.into(),
            })?;
            let batches =
                context.execute_logical_plan(plan.clone()).await?.execute_stream().await?;
            if self.unloads_code && at + 1 == self.statements.len() {
                self.runtime.iter().for_each(Runtime::unload_code);
            }
            match (gives_result(statement), output) {
                (true, Output::File(path)) => {
                    rows = write(batches, plan, path, self.runtime.as_ref()).await?
                }
                (true, Output::Print) => rows = print(batches).await?,
                _ => batches.try_for_each(async |_| Ok(())).await?,
            }
        }
        Ok(rows)
    }

    /// Returns whether the statement names a table that the folder lacks.
    async fn register_tables(
        &self,
        context: &SessionContext,
        statement: &Statement,
    ) -> Result<bool> {
        let mut has_unknown = false;
        for table in context.state().resolve_table_references(statement)? {
            match self.tables.get(&table.table().to_lowercase()) {
                _ if context.table_exist(table.clone())? => {}
                Some(path) => register(context, table, path.clone()).await?,
                None => has_unknown = true,
            }
        }
        Ok(has_unknown)
    }
}

fn list_tables(data: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut tables = BTreeMap::new();
    for entry in fs::read_dir(data.canonicalize()?)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let table = name.strip_suffix(".parquet").or(path.is_dir().then_some(&name));
        if let Some(table) = table.filter(|table| !table.starts_with(['.', '_'])) {
            tables.insert(table.to_owned(), path);
        }
    }
    Ok(tables)
}

async fn register(context: &SessionContext, name: TableReference, path: PathBuf) -> Result<()> {
    let files = tokio::task::spawn_blocking(|| ParquetTable::open(path)).await??;
    let view = table::view(&name, &files)?;
    context.register_table(name, Arc::new(view))?;
    Ok(())
}

/// The file appears whole or not at all.
async fn write(
    mut batches: SendableRecordBatchStream,
    plan: LogicalPlan,
    path: &Path,
    runtime: Option<&Runtime>,
) -> Result<usize> {
    let schema = table::describe(plan, &batches.schema())?;
    let mut writer = ParquetWriter::create(path, &schema, ROW_GROUP_BYTES)?;
    while let Some(batch) = batches.try_next().await? {
        // Ordinary rows are written outside any task, and count as the process's overhead.
        let bytes = writer.bytes_to_write(&batch);
        let Some(runtime) = runtime.filter(|_| bytes > ROW_GROUP_BYTES) else {
            writer.write(&batch)?;
            continue;
        };
        let task = runtime.query("writing a long row").start_async().await?;
        let _room = task.reserve(bytes).await?;
        task.in_scope(|| writer.write(&batch))?;
    }
    Ok(writer.commit()? as usize)
}

async fn print(mut batches: SendableRecordBatchStream) -> Result<usize> {
    let (mut first, mut rows) = (Vec::new(), 0);
    while let Some(batch) = batches.try_next().await? {
        let printed = batch.num_rows().min(PRINTED_ROWS.saturating_sub(rows));
        first.extend((printed > 0).then(|| batch.slice(0, printed)));
        rows += batch.num_rows();
    }
    let table = pretty_format_batches_with_schema(batches.schema(), &first)?.to_string();
    table.lines().try_for_each(|line| writeln!(io::stdout(), "{}", Printable(line)))?;
    Ok(rows)
}

pub fn summary(rows: usize, start: Instant) -> Result<String> {
    let (seconds, peak) = (start.elapsed().as_secs_f64(), Bytes(os::peak_resident_bytes()?));
    Ok(format!("{rows} rows in {seconds:.3} s, peak resident {peak}"))
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    // DataFusion's errors repeat their causes in their own messages.
    let mut message = String::from("error");
    for cause in error.chain() {
        let cause = cause.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message.lines().for_each(|line| eprintln!("{}", Printable(line)));
    ExitCode::FAILURE
}
