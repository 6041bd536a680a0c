//! A [Ballista](ballista_core) executor whose memory limit holds, and whose stages finish on disk.
//!
//! It joins a stock scheduler and serves stock clients. The binary `memweir-executor` is ready to run.
//! An executor of your own installs memweir's allocator, and passes its configuration to [`install`]:
//!
//! ```no_run
//! use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
//!
//! #[global_allocator]
//! static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let runtime = memweir::Runtime::builder().memory_limit(4 << 30).build()?;
//!     let config = memweir_ballista::install(ExecutorProcessConfig::default(), &runtime).await?;
//!     Ok(start_executor_process(config.into()).await?)
//! }
//! ```

#![forbid(unsafe_code)]

// The layers, lowest first. Each imports only those before it.
mod budget;
mod streams;

mod shuffle;

mod inputs;
mod unions;

mod joins;

mod engine;

mod install;

pub mod command;

pub use install::install;

type Node = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;
