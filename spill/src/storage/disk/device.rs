//! What all directories on one disk share, in all sibling stores.

use std::sync::Arc;

use memweir_tracker::Lock;

use super::cleaner::Cleaner;
use super::pace::Pace;
use super::stalls::Stalls;

pub(crate) struct Device {
    pub pace: Arc<Lock<Pace>>,
    pub stalls: Lock<Stalls>,
    /// Its jobs wait for the disk, so no other disk shares it.
    pub cleaner: Cleaner,
}
