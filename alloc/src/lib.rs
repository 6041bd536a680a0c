//! Getting bytes: memweir's tracking global allocator, chunk cache and mappings.
