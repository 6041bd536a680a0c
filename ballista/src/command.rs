//! The `memweir-executor` command, for a program that has other commands or functions of its own.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ballista_core::config::LogRotationPolicy;
use ballista_core::error::BallistaError;
use ballista_core::object_store::{runtime_env_with_s3_support, session_config_with_s3_support};
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::health::spawn_health_server;
use memweir::{Bytes, Runtime, Size};
use tokio::net::TcpListener;
use tracing_appender::rolling::{RollingFileAppender, Rotation};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::budget::LEAST_LIMIT_BYTES;

/// A Ballista executor whose memory limit holds, and whose stages finish on disk.
#[derive(Debug, clap::Parser)]
#[command(name = "memweir-executor", version, about = None, long_about = None)]
pub struct Args {
    /// The most resident memory that the process may take, such as 8GiB or 80% [default: 90%]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Size>,
    /// Spill to this folder; repeat it to use several [default: a temporary folder on disk]
    #[arg(long, value_name = "DIR")]
    spill_dir: Vec<PathBuf>,
    /// The most spill data on disk at once, such as 100GiB [default: 90% of the free space]
    #[arg(long, value_name = "SIZE")]
    spill_quota: Option<Size>,
    /// Spill after every batch, however much memory is free
    #[arg(long)]
    force_spill: bool,
    /// Serve the status page and its metrics here, such as 127.0.0.1:9090. They have no login
    #[arg(long, value_name = "ADDR")]
    status: Option<SocketAddr>,
    #[command(flatten, next_help_heading = "Ballista's options")]
    ballista: ballista_executor::config::Config,
}

/// Why an executor could not start, or has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Ballista's own pool was given a size.
    #[error("--memory-pool-size has no meaning here; --memory-limit bounds the whole process")]
    PoolSize,
    /// The memory limit, in bytes, leaves no room beside the executor's code.
    #[error("a memory limit of {} is too low; an executor needs {}", Bytes(*.0), Bytes(LEAST_LIMIT_BYTES))]
    Limit(usize),
    /// memweir's settings were refused.
    #[error(transparent)]
    Settings(#[from] memweir::error::BuildError),
    /// The limit is too low to serve shuffles.
    #[error(transparent)]
    Memory(#[from] memweir::MemoryError),
    /// The status page's address cannot be used.
    #[error("cannot serve the status page at {0}: {1}")]
    Status(SocketAddr, io::Error),
    /// The log cannot be opened.
    #[error("cannot start the log: {0}")]
    Log(Box<dyn std::error::Error + Send + Sync>),
    /// Ballista's executor has failed.
    #[error(transparent)]
    Ballista(#[from] BallistaError),
}

impl Args {
    /// Runs the executor until it is stopped. memweir's allocator must be the global one.
    pub async fn run(self) -> Result<(), Error> {
        if self.ballista.memory_pool_size.is_some() {
            return Err(Error::PoolSize);
        }
        let health_port = self.ballista.bind_health_port;
        let mut config = ExecutorProcessConfig::try_from(self.ballista)?;
        config.override_config_producer = Some(Arc::new(session_config_with_s3_support));
        config.override_runtime_producer = Some(Arc::new(runtime_env_with_s3_support));
        start_log(&config).map_err(Error::Log)?;

        let mut runtime =
            Runtime::builder().spill_dirs(self.spill_dir).force_spill(self.force_spill);
        runtime = self.memory_limit.into_iter().fold(runtime, |it, size| it.memory_limit(size));
        runtime = self.spill_quota.into_iter().fold(runtime, |it, size| it.spill_quota(size));
        let runtime = runtime.build()?;
        if runtime.limit_bytes() < LEAST_LIMIT_BYTES {
            return Err(Error::Limit(runtime.limit_bytes()));
        }
        if let Some(address) = self.status {
            let listener =
                TcpListener::bind(address).await.map_err(|it| Error::Status(address, it))?;
            tokio::spawn(axum::serve(listener, memweir::status::router(&runtime)).into_future());
        }

        let health = format!("{}:{health_port}", config.bind_host).parse();
        let health =
            health.map_err(|it| BallistaError::Configuration(format!("--bind-host: {it}")))?;
        let (_serving, stopped) = tokio::sync::oneshot::channel();
        spawn_health_server(health, config.health.clone(), stopped);
        Ok(start_executor_process(Arc::new(crate::install(config, &runtime).await?)).await?)
    }
}

fn start_log(
    config: &ExecutorProcessConfig,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let rotation = match config.log_rotation_policy {
        LogRotationPolicy::Minutely => Rotation::MINUTELY,
        LogRotationPolicy::Hourly => Rotation::HOURLY,
        LogRotationPolicy::Daily => Rotation::DAILY,
        LogRotationPolicy::Never => Rotation::NEVER,
    };
    let files = RollingFileAppender::builder().rotation(rotation);
    let writer = match &config.log_dir {
        Some(folder) => {
            BoxMakeWriter::new(files.filename_prefix(config.log_file_name_prefix()).build(folder)?)
        }
        None => BoxMakeWriter::new(io::stdout),
    };
    let filter = EnvFilter::try_from_default_env()
        .or_else(|_| EnvFilter::try_new(&config.special_mod_log_level))?;
    let log =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer).with_ansi(false);
    log.with_thread_names(config.print_thread_info).try_init()
}
