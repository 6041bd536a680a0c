//! What explains resident memory.

use serde::Serialize;

/// Resident memory, split into parts that add up to it.
///
/// A block that is allocated and not yet touched is counted but not resident. Each part is
/// therefore capped at what the ones before it leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ResidentParts {
    /// The program and its libraries.
    pub code_bytes: usize,
    /// Live bytes of tasks, with leftovers and the caches that are charged to a task.
    pub task_bytes: usize,
    /// Allocated outside any task.
    pub unowned_bytes: usize,
    /// Free chunks, and the free blocks that threads keep.
    pub allocator_cached_bytes: usize,
    /// Pages that the heap has freed and not returned. Zero for a heap that does not tell.
    pub unused_page_bytes: usize,
    /// The rest: stacks, the heap's fragmentation and metadata, and memory that bypasses the hook.
    pub other_bytes: usize,
}

impl ResidentParts {
    pub(super) fn fitted_to(mut self, resident_bytes: usize) -> Self {
        self.other_bytes = resident_bytes;
        for part in [
            &mut self.code_bytes,
            &mut self.task_bytes,
            &mut self.unowned_bytes,
            &mut self.allocator_cached_bytes,
            &mut self.unused_page_bytes,
        ] {
            *part = self.other_bytes.min(*part);
            self.other_bytes -= *part;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_even_when_more_is_counted_than_is_resident() {
        let known = ResidentParts {
            code_bytes: 10,
            task_bytes: 50,
            unused_page_bytes: 20,
            ..ResidentParts::default()
        };
        assert_eq!(known.fitted_to(100), ResidentParts { other_bytes: 20, ..known });
        assert_eq!(known.fitted_to(70), ResidentParts { unused_page_bytes: 10, ..known });
        let untouched = ResidentParts { task_bytes: 30, unused_page_bytes: 0, ..known };
        assert_eq!(known.fitted_to(40), untouched);
    }
}
