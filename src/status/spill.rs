//! The runtime's spill storage, over its own store and those in other directories.

use serde::Serialize;

use crate::Runtime;

#[derive(Serialize)]
pub(super) struct StoreReport {
    pub used_bytes: u64,
    pub quota_bytes: u64,
    pub io_mode: String,
    pub direct_io: bool,
    encrypted: bool,
    pub open_files: usize,
    created_files: u64,
    directories: Vec<String>,
}

impl StoreReport {
    #[cfg(not(feature = "spill"))]
    pub(super) fn read(_: &Runtime) -> Option<Self> {
        None
    }

    #[cfg(feature = "spill")]
    pub(super) fn read(runtime: &Runtime) -> Option<Self> {
        use memweir_spill::SpillStore;

        let own = runtime.spill_store()?;
        let siblings = own.siblings();
        let stores = || [own].into_iter().chain(&siblings);
        // There can be thousands of siblings, most of them idle.
        let listed = [own].into_iter().chain(siblings.iter().filter(|s| s.open_files() > 0));
        Some(Self {
            used_bytes: stores().map(SpillStore::used_bytes).sum(),
            quota_bytes: own.quota_bytes(),
            io_mode: own.io_mode().to_string(),
            direct_io: own.is_direct(),
            encrypted: own.is_encrypted(),
            open_files: stores().map(SpillStore::open_files).sum(),
            created_files: stores().map(SpillStore::created_files).sum(),
            // A path need not be UTF-8, and JSON must be.
            directories: (listed.flat_map(SpillStore::directories))
                .map(|path| path.display().to_string())
                .collect(),
        })
    }
}
