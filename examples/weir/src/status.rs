//! `--status`: the status page, served on the control thread for as long as the run lasts.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use memweir::history::TaskOutcome;
use memweir::{Runtime, TaskKind};
use tokio::net::TcpListener;

use crate::failure::Stopped;

/// Every open page polls within this time, even in a hidden tab.
const POLL_WINDOW: Duration = Duration::from_secs(4);

pub async fn serve(runtime: &Runtime, address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .map_err(|error| anyhow!("cannot listen on {address} for --status: {error}"))?;
    // With port 0, this is the only way to learn the port.
    let _ = writeln!(io::stderr(), "status page: http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, memweir::status::router(runtime)).into_future());
    Ok(())
}

/// Goes on serving until open pages have had time to read why the run failed, or a signal comes.
pub async fn show_failure(
    runtime: &Runtime,
    error: &anyhow::Error,
    stop: impl Future<Output = Stopped>,
) {
    if error.is::<Stopped>() {
        return;
    }
    // The page shows only tasks' failures, and bad input or a full disk can fail outside any task.
    if runtime.history().counts.cancellations == 0
        && let Ok(run) = runtime.task(TaskKind::Global, "weir").start_async().await
    {
        run.cancel_as(TaskOutcome::Failed, error);
    }
    let _ = tokio::time::timeout(POLL_WINDOW, stop).await;
}
