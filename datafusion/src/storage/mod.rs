//! A query's I/O: where it spills, DataFusion's spill files, and the object stores that it scans.

mod location;
mod object_store;
mod spill_file;

pub(crate) use location::{SpillLocation, SpillLocator, disk_manager_in_mode};
pub(crate) use object_store::ReservingRegistry;
pub(crate) use spill_file::SpillFiles;
