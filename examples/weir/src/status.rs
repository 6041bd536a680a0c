//! `--status`: the status page, served on the control thread for as long as the run lasts.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use memweir::Runtime;
use tokio::net::TcpListener;

pub async fn serve(runtime: &Runtime, address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .map_err(|error| anyhow!("cannot listen on {address} for --status: {error}"))?;
    // With port 0, this is the only way to learn the port.
    let _ = writeln!(io::stderr(), "status page: http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, memweir::status::router(runtime)).into_future());
    Ok(())
}
