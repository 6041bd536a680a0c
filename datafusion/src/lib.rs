//! A memory limit that holds, and SQL that finishes on disk, for [DataFusion](datafusion).
//!
//! Install memweir's allocator, and pass each `SessionContext` through [`SessionMemory::install`]:
//!
//! ```
//! # use memweir_datafusion::datafusion;
//! use datafusion::prelude::SessionContext;
//! use memweir_datafusion::SessionMemory;
//!
//! #[global_allocator]
//! static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let runtime = memweir::Runtime::builder().memory_limit(512 << 20).build()?;
//!     let context = SessionMemory::new(&runtime).install(SessionContext::new());
//!
//!     let pairs = "SELECT * FROM range(1000) a JOIN range(2000) b ON a.value = b.value * 2";
//!     assert_eq!(context.sql(pairs).await?.count().await?, 500);
//!     Ok(())
//! }
//! ```
//!
//! Each plan that the session executes then runs as a memweir query, with a tracker for each operator.
//! Its joins, aggregations, sorts, windows and recursions are memweir's, and its batches are sized by
//! bytes. DataFusion's other operators get a pool that goes by measured bytes, and spill to memweir's
//! storage. A query that cannot go on fails alone, with `ResourcesExhausted`.
//!
//! Plans must be executed on tokio.
//!
//! The feature `datafusion-56`, the default, or `datafusion-55` chooses the version of DataFusion.
//! With both it is 55.

#![forbid(unsafe_code)]

#[cfg(not(feature = "datafusion-55"))]
pub extern crate datafusion;
#[cfg(feature = "datafusion-55")]
pub extern crate datafusion_55 as datafusion;

#[cfg(not(any(feature = "datafusion-55", feature = "datafusion-56")))]
compile_error!("turn on the feature `datafusion-56` or `datafusion-55`");

mod error;
mod tracer;
mod version;

// The layers, lowest first. Each imports only those before it.
mod storage;

mod query;

mod nodes;
mod union;

mod exec;

mod batches;
mod scan;
mod sink;

mod session;

mod execution;

mod optimizer;

mod install;

pub use install::SessionMemory;
pub use optimizer::PlanNeeds;
pub use tracer::ScopeTracer;

type Node = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;
