//! Puts a memweir runtime in charge of an executor's configuration.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ballista_executor::executor_process::ExecutorProcessConfig;
use memweir::{MemoryError, Runtime};

use crate::budget::most_vcores;
use crate::engine::Engine;
use crate::shuffle;

/// `config` for an executor whose tasks and shuffles all share the limit of `runtime`.
///
/// It replaces the execution engine, the memory pool and the Flight service, and lowers `vcores` if
/// memory is too short for them. It fails if the runtime cannot spare 4 MiB for serving shuffles.
pub async fn install(
    config: ExecutorProcessConfig,
    runtime: &Runtime,
) -> Result<ExecutorProcessConfig, MemoryError> {
    let wanted = NonZeroUsize::new(config.vcores).or(std::thread::available_parallelism().ok());
    let wanted = wanted.map_or(1, NonZeroUsize::get);
    let vcores = wanted.min(most_vcores(runtime.capacity_bytes()));
    if vcores < wanted {
        tracing::warn!(wanted, vcores, "the memory limit is too low for all vcores");
    }
    Ok(ExecutorProcessConfig {
        vcores,
        // Any other size makes Ballista give each task a fixed share.
        memory_pool_size: Some(0),
        override_execution_engine: Some(Arc::new(Engine::new(runtime, vcores))),
        override_arrow_flight_service: Some(shuffle::server(&config, runtime).await?),
        ..config
    })
}
