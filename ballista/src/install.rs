//! Puts a memweir runtime in charge of an executor's configuration.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ballista_core::extension::ballista_scalar_functions;
use ballista_core::registry::BallistaFunctionRegistry;
use ballista_executor::executor_process::ExecutorProcessConfig;
use memweir::{MemoryError, Runtime};

use crate::budget::most_vcores;
use crate::engine::Engine;
use crate::shuffle;

/// `config` for an executor whose tasks and shuffles all share the limit of `runtime`.
///
/// It replaces the execution engine, the memory pool and the Flight service, and lowers `vcores` if
/// memory is too short for them. It fails if the runtime cannot spare 4 MiB for serving shuffles.
/// Set all else first, since it reads `config`.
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
        // No task uses this pool. The size of its share tells it how many vcores it has.
        memory_pool_size: Some(vcores as u64),
        override_function_registry: config
            .override_function_registry
            .clone()
            .or_else(all_functions),
        override_execution_engine: Some(Arc::new(Engine::new(
            runtime,
            config.executor_id.clone(),
            vcores,
        ))),
        override_arrow_flight_service: Some(shuffle::server(&config, runtime).await?),
        ..config
    })
}

/// Ballista's default lacks the functions of arrays, maps and structs, which its clients plan with.
fn all_functions() -> Option<Arc<BallistaFunctionRegistry>> {
    let named = ballista_scalar_functions().into_iter().map(|it| (it.name().to_owned(), it));
    let scalar_functions = named.collect();
    Some(Arc::new(BallistaFunctionRegistry { scalar_functions, ..Default::default() }))
}
