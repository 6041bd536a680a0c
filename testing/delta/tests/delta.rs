//! delta-rs plans with the session that it is given, so its queries and merges run under the limit.

use std::sync::Arc;

use deltalake_core::DeltaTable;
use deltalake_core::arrow::array::AsArray;
use deltalake_core::arrow::datatypes::Int64Type;
use deltalake_core::datafusion::prelude::SessionContext;
use deltalake_core::delta_datafusion::create_session;
use memweir::Runtime;
use memweir_datafusion::SessionMemory;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

const BUDGET_BYTES: usize = 64 << 20;

/// With 400 bytes each, they take over twice the budget.
const ROWS: i64 = 400_000;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

fn accounts(ids: &str, balance: i64) -> String {
    format!(
        "SELECT value AS id, {balance} AS balance, repeat(lpad(value::text, 10, '0'), 40) AS note
         FROM range({ids})"
    )
}

async fn numbers(context: &SessionContext, table: &DeltaTable, sql: &str) -> Outcome<Vec<i64>> {
    context.deregister_table("accounts")?;
    context.register_table("accounts", table.table_provider().await?)?;
    let batches = context.sql(sql).await?.collect().await?;
    Ok(batches[0].columns().iter().map(|it| it.as_primitive::<Int64Type>().value(0)).collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_larger_than_memory_is_queried_and_merged() -> Outcome<()> {
    let runtime = Runtime::builder().budget(BUDGET_BYTES).build()?;
    let state = SessionMemory::new(&runtime).install_in_state(create_session().state());
    let context = SessionContext::new_with_state(state.clone());
    let spilled_bytes = || runtime.snapshot().spill_written_bytes;

    let folder = tempfile::tempdir()?;
    let table = DeltaTable::try_from_url(deltalake_core::ensure_table_uri(
        folder.path().to_string_lossy(),
    )?);
    let rows = context.sql(&accounts(&format!("0, {ROWS}"), 1)).await?.into_unoptimized_plan();
    let write = table.await?.write([]).with_input_plan(rows);
    let table = write.with_session_state(Arc::new(state.clone())).await?;
    table.update_datafusion_session(&state)?;

    let distinct =
        "SELECT count(*), sum(n) FROM (SELECT note, count(*) n FROM accounts GROUP BY note)";
    assert_eq!(numbers(&context, &table, distinct).await?, [ROWS, ROWS]);
    let spilled_by_query = spilled_bytes();
    assert!(spilled_by_query > 0);

    // Every second id, of which half are new.
    let changes = context.sql(&accounts(&format!("0, {}, 2", 2 * ROWS), 10)).await?;
    let (table, metrics) = table
        .merge(changes, "old.id = new.id")
        .with_source_alias("new")
        .with_target_alias("old")
        .with_session_state(Arc::new(state))
        .when_matched_update(|update| update.update("balance", "old.balance + new.balance"))?
        .when_not_matched_insert(|insert| {
            insert.set("id", "new.id").set("balance", "new.balance").set("note", "new.note")
        })?
        .await?;
    let half = ROWS as usize / 2;
    assert_eq!((metrics.num_target_rows_updated, metrics.num_target_rows_inserted), (half, half));
    assert!(spilled_bytes() > spilled_by_query);

    let totals = "SELECT count(*), count(DISTINCT id), sum(balance),
        count(*) FILTER (WHERE note = repeat(lpad(id::text, 10, '0'), 40)) FROM accounts";
    let rows = ROWS + ROWS / 2;
    assert_eq!(numbers(&context, &table, totals).await?, [rows, rows, 11 * ROWS, rows]);
    let peak_bytes = runtime.snapshot().peak_bytes;
    assert!(peak_bytes <= BUDGET_BYTES, "the tasks peaked at {peak_bytes} bytes");
    Ok(())
}
