//! When the containers grow, and by how much.
//!
//! Every rule is a pure function from sizes to a size. `None` means that the answer would pass
//! `isize::MAX` bytes, which the containers report as `MemoryError::CapacityOverflow`.

const MIB: usize = 1 << 20;

/// The smallest block that a growing [`PodArray`](crate::PodArray) asks for.
pub const MIN_ARRAY_BYTES: usize = 64;
/// The size of an [`Arena`](crate::Arena)'s first chunk.
pub const FIRST_CHUNK_BYTES: usize = 4096;
/// The chunk size from which an arena stops doubling and grows in multiples of this.
pub const LINEAR_CHUNK_BYTES: usize = 128 * MIB;
/// The size of a [`HashTable`](crate::HashTable)'s first bucket array.
pub const MIN_TABLE_BUCKETS: usize = 16;
/// The bucket array size from which a table grows 2x rather than 4x.
pub const DOUBLING_TABLE_BYTES: usize = 8 * MIB;
/// The bucket array size from which a table fills to 75% rather than 50%.
pub const DENSE_TABLE_BYTES: usize = 2048 * MIB;
/// A [`PartitionedHashTable`](crate::PartitionedHashTable) splits rather than grow past this,
/// which is about the size of a core's L2 cache.
pub const SPLIT_TABLE_BYTES: usize = MIB;

fn addressable(bytes: usize) -> Option<usize> {
    (bytes <= isize::MAX as usize).then_some(bytes)
}

/// The block that an array grows to when it must hold `items`.
///
/// Always a power of two, so an array doubles, wastes none of the allocator's rounding, and ends
/// at the same size whether it was filled in one step or many.
pub fn array_bytes(items: usize, item_bytes: usize) -> Option<usize> {
    addressable(items.checked_mul(item_bytes)?.max(MIN_ARRAY_BYTES).checked_next_power_of_two()?)
}

/// The chunk that follows one of `chunk_bytes` (0 for none) when `request_bytes` did not fit.
pub fn next_chunk_bytes(chunk_bytes: usize, request_bytes: usize) -> Option<usize> {
    addressable(if chunk_bytes < LINEAR_CHUNK_BYTES {
        (2 * chunk_bytes).max(FIRST_CHUNK_BYTES).max(request_bytes)
    } else {
        request_bytes.max(1).checked_next_multiple_of(LINEAR_CHUNK_BYTES)?
    })
}

/// The keys that a table of `buckets` holds before the next one makes it grow.
pub fn table_capacity(buckets: usize, bucket_bytes: usize) -> usize {
    if buckets.saturating_mul(bucket_bytes) < DENSE_TABLE_BYTES {
        buckets / 2
    } else {
        buckets / 4 * 3
    }
}

/// The buckets that a full table of `buckets` (0 for none) grows to.
pub fn next_table_buckets(buckets: usize, bucket_bytes: usize) -> Option<usize> {
    let factor = if buckets.checked_mul(bucket_bytes)? < DOUBLING_TABLE_BYTES { 4 } else { 2 };
    let next = buckets.checked_mul(factor)?.max(MIN_TABLE_BUCKETS);
    addressable(next.checked_mul(bucket_bytes)?).map(|_| next)
}

/// The buckets that a table of `buckets` has once it has grown to hold `keys`.
pub fn grown_table_buckets(mut buckets: usize, keys: usize, bucket_bytes: usize) -> Option<usize> {
    while table_capacity(buckets, bucket_bytes) < keys {
        buckets = next_table_buckets(buckets, bucket_bytes)?;
    }
    Some(buckets)
}

/// The fewest buckets that hold `keys`, for a table that is sized in advance.
pub fn presized_table_buckets(keys: usize, bucket_bytes: usize) -> Option<usize> {
    let mut buckets = 0;
    while table_capacity(buckets, bucket_bytes) < keys {
        buckets = buckets.checked_mul(2)?.max(MIN_TABLE_BUCKETS);
    }
    addressable(buckets.checked_mul(bucket_bytes)?).map(|_| buckets)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOP_BIT: usize = 1 << (usize::BITS - 1);

    #[test]
    fn arrays_double() {
        assert_eq!(array_bytes(1, 1), Some(64));
        assert_eq!(array_bytes(8, 8), Some(64));
        assert_eq!(array_bytes(9, 8), Some(128));
        assert_eq!(array_bytes(21, 3), Some(64));
        assert_eq!(array_bytes(22, 3), Some(128));
        assert_eq!(array_bytes(TOP_BIT / 2, 1), Some(TOP_BIT / 2));
        assert_eq!(array_bytes(TOP_BIT / 2 + 1, 1), None);
        assert_eq!(array_bytes(usize::MAX / 3 + 1, 3), None);
    }

    #[test]
    fn chunks_double_under_128_mib() {
        assert_eq!(next_chunk_bytes(0, 1), Some(4096));
        assert_eq!(next_chunk_bytes(0, 4097), Some(4097));
        assert_eq!(next_chunk_bytes(4096, 8192), Some(8192));
        assert_eq!(next_chunk_bytes(4096, 8193), Some(8193));
        assert_eq!(next_chunk_bytes(128 * MIB - 1, 1), Some(256 * MIB - 2));
        assert_eq!(next_chunk_bytes(4096, TOP_BIT), None);
    }

    #[test]
    fn chunks_are_multiples_of_128_mib_from_there() {
        assert_eq!(next_chunk_bytes(128 * MIB, 1), Some(128 * MIB));
        assert_eq!(next_chunk_bytes(128 * MIB, 128 * MIB), Some(128 * MIB));
        assert_eq!(next_chunk_bytes(128 * MIB, 128 * MIB + 1), Some(256 * MIB));
        assert_eq!(next_chunk_bytes(1024 * MIB, 0), Some(128 * MIB));
        assert_eq!(next_chunk_bytes(128 * MIB, TOP_BIT - 1), None);
        assert_eq!(next_chunk_bytes(128 * MIB, usize::MAX), None);
    }

    #[test]
    fn tables_grow_4x_under_8_mib_then_2x() {
        assert_eq!(next_table_buckets(0, 8), Some(16));
        assert_eq!(next_table_buckets(MIB / 2, 8), Some(2 * MIB));
        assert_eq!(next_table_buckets(MIB, 7), Some(4 * MIB));
        assert_eq!(next_table_buckets(MIB, 8), Some(2 * MIB));
        assert_eq!(next_table_buckets(MIB / 2, 16), Some(MIB));
        assert_eq!(next_table_buckets(TOP_BIT / 16, 8), None);
    }

    #[test]
    fn tables_fill_to_half_under_2_gib_then_three_quarters() {
        assert_eq!(table_capacity(0, 8), 0);
        assert_eq!(table_capacity(128 * MIB, 8), 64 * MIB);
        assert_eq!(table_capacity(256 * MIB, 7), 128 * MIB);
        assert_eq!(table_capacity(256 * MIB, 8), 192 * MIB);
    }

    #[test]
    fn presizing_skips_the_4x_steps() {
        assert_eq!(presized_table_buckets(0, 8), Some(0));
        assert_eq!(presized_table_buckets(8, 8), Some(16));
        assert_eq!(presized_table_buckets(9, 8), Some(32));
        assert_eq!(grown_table_buckets(0, 8, 8), Some(16));
        assert_eq!(grown_table_buckets(0, 9, 8), Some(64));
        assert_eq!(presized_table_buckets(192 * MIB, 8), Some(256 * MIB));
        assert_eq!(presized_table_buckets(192 * MIB + 1, 8), Some(512 * MIB));
        assert_eq!(presized_table_buckets(usize::MAX, 8), None);
        assert_eq!(grown_table_buckets(0, usize::MAX, 8), None);
    }
}
