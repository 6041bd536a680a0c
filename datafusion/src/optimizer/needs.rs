//! What a host relies on in a plan, beyond the rows that it gives.

/// What must stay as it is when a finished plan is [rewritten](crate::SessionMemory::rewrite).
///
/// The default keeps everything, which is always correct. Each `without` makes some plans faster or
/// smaller, and gives wrong results if it is not true.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PlanNeeds {
    pub(crate) order: bool,
    pub(crate) partitions: bool,
    pub(crate) sinks: bool,
}

impl Default for PlanNeeds {
    fn default() -> Self {
        Self { order: true, partitions: true, sinks: true }
    }
}

impl PlanNeeds {
    /// The query has no `ORDER BY`, not even one that the plan meets without a sort.
    pub fn without_order(self) -> Self {
        Self { order: false, ..self }
    }

    /// The host reads all output partitions at once, and any may give any row, in any order.
    pub fn without_partitions(self) -> Self {
        Self { partitions: false, ..self }
    }

    /// The host does not ask the plan's file sinks what they wrote, so others may write for them.
    pub fn without_sinks(self) -> Self {
        Self { sinks: false, ..self }
    }
}
