//! Runs a script on the tables that it names, and delivers its result.

pub mod console;
mod footers;
pub mod os;
pub mod scan;
mod script;
mod table;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use datafusion::common::TableReference;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use memweir::{Bytes, Runtime};
use memweir_operators::ParquetTable;
use memweir_operators::parquet::ParquetWriter;
use script::{Script, gives_result};

/// The writer holds a whole row group.
const ROW_GROUP_BYTES: usize = 4 << 20;

pub struct Job {
    script: Script,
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

impl Job {
    pub fn open(data: &Path, query: &Path) -> Result<Self> {
        Ok(Self { script: Script::open(data, query)?, runtime: None, unloads_code: false })
    }

    /// Returns how many rows the result has.
    pub async fn run(&self, context: SessionContext, output: Output<'_>) -> Result<usize> {
        let mut rows = 0;
        for (at, statement) in self.script.statements.iter().enumerate() {
            let plan =
                self.script.plan(&context, statement, |name, path| register(&context, name, path));
            let plan = plan.await?;
            let batches =
                context.execute_logical_plan(plan.clone()).await?.execute_stream().await?;
            if self.unloads_code && at + 1 == self.script.statements.len() {
                self.runtime.iter().for_each(Runtime::unload_code);
            }
            match (gives_result(statement), output) {
                (true, Output::File(path)) => {
                    rows = write(batches, plan, path, self.runtime.as_ref()).await?
                }
                (true, Output::Print) => rows = console::print(batches).await?,
                _ => batches.try_for_each(async |_| Ok(())).await?,
            }
        }
        Ok(rows)
    }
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

pub fn summary(rows: usize, start: Instant) -> Result<String> {
    let (seconds, peak) = (start.elapsed().as_secs_f64(), Bytes(os::peak_resident_bytes()?));
    Ok(format!("{rows} rows in {seconds:.3} s, peak resident {peak}"))
}
