//! Query operators over Arrow batches that finish on disk when memory runs out.
//!
//! They use only what memweir gives any host, and no `unsafe`. Semantics are SQL's, and the same
//! with and without spill: NULL keys never join and group together, NaN equals NaN and sorts above
//! all numbers, -0 equals +0, and a sum never wraps.
//!
//! A [`Plan`] is built from [`Flow`]s, and turned into drivers for the host's executor:
//!
//! ```
//! # #[global_allocator]
//! # static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
//! use memweir_operators::arrow::array::record_batch;
//! use memweir_operators::{Aggregate, Plan, Resources, SortKey};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let sales = record_batch!(("shop", Utf8, ["b", "a", "b"]), ("units", Int64, [1, 2, 3]))?;
//! let plan = Plan::new(Resources::new(2, 16 << 20));
//! let result = plan
//!     .batches(sales.schema(), vec![sales])
//!     .aggregate(&["shop"], &[Aggregate::Max("units".into())])?
//!     .sort(&[SortKey::ascending("shop")])?
//!     .collect(10);
//!
//! let runtime = memweir::Runtime::builder().budget(16 << 20).build()?;
//! let query = runtime.query("units by shop").minimum(plan.minimum_bytes()).start()?;
//! futures::executor::block_on(futures::future::try_join_all(plan.into_drivers(&query)))?;
//!
//! let expected = record_batch!(("shop", Utf8, ["a", "b"]), ("max_units", Int64, [2, 3]))?;
//! assert_eq!(result.batches()[0].columns(), expected.columns());
//! # Ok(())
//! # }
//! ```
//!
//! # Features
//!
//! `arrow-60`, the default, or `arrow-59` chooses the version of [`arrow`]. With both it is 59.
//! `parquet-codecs`, a default too, reads and writes compressed Parquet files.
//!
//! # Keys and payload
//!
//! Any Arrow type is a key, and travels as payload. Lists, structs and maps compare element by element,
//! and NULLs inside them are equal. A month equals thirty days, and a day 24 hours, and a group's
//! interval is given in its largest units. Dictionary and run-end
//! columns are expanded to their values where they enter a plan, also inside nested types.
//!
//! # Memory
//!
//! Each operator holds a minimum that follows from [`Resources`], and can finish within it.
//! [`Plan::minimum_bytes`] adds them up. The one thing that grows with the input is the list of
//! blocks on disk, by about 32 bytes a block. The minimum has room for 1,500 blocks or more for
//! each driver of each operator that spills; beyond that the list needs memory of its own.
//!
//! A row that is larger than a batch is reserved for on its own, and is held about four times over
//! at worst: in its batch, encoded, in a block that is rounded up to a power of two, and in the
//! output. A row whose copies do not fit fails its query with an error that names the limit.

#![forbid(unsafe_code)]

#[cfg(feature = "arrow-59")]
pub extern crate arrow_59 as arrow;
#[cfg(feature = "arrow-59")]
extern crate arrow_ipc_59 as arrow_ipc;
#[cfg(feature = "arrow-59")]
extern crate parquet_59 as parquet_rs;

#[cfg(not(feature = "arrow-59"))]
pub extern crate arrow;
#[cfg(not(feature = "arrow-59"))]
extern crate parquet as parquet_rs;

#[cfg(not(any(feature = "arrow-59", feature = "arrow-60")))]
compile_error!("turn on the feature `arrow-60` or `arrow-59`");

pub mod aggregate;
pub mod batches;
mod coalesce;
mod collect;
mod cte;
mod error;
mod join;
mod map;
mod names;
mod os;
pub mod parquet;
mod plan;
mod resources;
mod rows;
mod runtime_filter;
mod section;
mod set_operation;
pub mod sizing;
mod sort;
mod version;
pub mod window;

#[cfg(test)]
mod tests;

pub use aggregate::Aggregate;
pub use collect::Collected;
pub use error::OperatorError;
pub use join::{BuildSide, Join, JoinSide, JoinType};
pub use parquet::{ParquetOutput, ParquetTable};
pub use plan::{Flow, Plan};
pub use resources::Resources;
pub use rows::{SortKey, cast_exactly, expanded_type, map_leaves, row_bytes};
pub use runtime_filter::RuntimeFilter;
pub use section::Section;
pub use window::WindowFunction;
