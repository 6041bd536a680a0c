//! Results and errors, as text on a terminal.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use datafusion::arrow::util::pretty::pretty_format_batches_with_schema;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use memweir::error::Printable;

const PRINTED_ROWS: usize = 40;

/// Prints the first rows, and returns how many there are in all.
pub async fn print(mut batches: SendableRecordBatchStream) -> Result<usize> {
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
