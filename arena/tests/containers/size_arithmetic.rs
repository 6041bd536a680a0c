//! Sizes near `usize::MAX` are errors that leave the contents alone, and are priced as impossible.

use std::alloc::Layout;
use std::fmt::Debug;
use std::iter;

use memweir_arena::{
    Arena, BytesMap, HashIndex, IntMap, IntMultiMap, KeyIds, MemoryError, Pod, PodArray,
    StringColumn,
};

/// Counts on both sides of every overflow: of the sum, of the bytes, and of their rounding.
fn huge_counts() -> impl Iterator<Item = usize> {
    let divisors = [1, 2, 3, 4, 6, 8, 16, 24, 48, 64, 1024];
    divisors.into_iter().flat_map(|divisor| {
        let count = usize::MAX / divisor;
        [count - 1, count, count.saturating_add(1), count.saturating_add(2)]
    })
}

/// `OutOfMemory` is the answer when the size exists but no address space holds it.
#[track_caller]
fn assert_refused<T>(result: Result<T, MemoryError>, bytes_to_add: usize, count: usize) {
    let refused =
        matches!(result, Err(MemoryError::CapacityOverflow | MemoryError::OutOfMemory { .. }));
    assert!(refused && bytes_to_add >= count / 2, "{count} was priced at {bytes_to_add}");
}

fn array_refuses<T: Pod + PartialEq + Debug>(item: T) {
    let mut array = PodArray::try_from(&[item; 2][..]).unwrap();
    let capacity = array.capacity();
    for count in huge_counts() {
        let price = array.bytes_to_add(count);
        assert_refused(array.try_reserve(count), price, count);
        assert_refused(array.try_resize(count, item), price, count);
        assert_refused(array.try_extend(iter::repeat_n(item, count)), price, count);
        assert_refused(PodArray::<T>::try_with_capacity(count), price, count);
        assert_refused(PodArray::<T>::try_with_alignment(count, 1 << 16), price, count);
        assert_eq!((&*array, array.capacity()), (&[item; 2][..], capacity));
    }
}

#[test]
fn arrays_of_any_item_size() {
    array_refuses(1_u8);
    array_refuses([1_u8; 3]);
    array_refuses(1_u64);
    array_refuses([1_u64; 3]);
}

#[test]
fn arrays_of_zero_sized_items_count_to_the_limit_and_stop() {
    let mut array = PodArray::<()>::try_with_capacity(usize::MAX).unwrap();
    array.try_resize(usize::MAX - 1, ()).unwrap();
    assert_eq!((array.bytes_to_add(1), array.bytes_to_add(2)), (0, usize::MAX));
    assert!(matches!(array.try_extend_from_slice(&[(); 2]), Err(MemoryError::CapacityOverflow)));
    array.try_push(()).unwrap();
    assert!(matches!(array.try_push(()), Err(MemoryError::CapacityOverflow)));
    assert_eq!((array.len(), array.allocated_bytes()), (usize::MAX, 0));
    assert!(array.into_bytes().is_empty());
}

#[test]
fn string_columns() {
    let mut column = StringColumn::new();
    assert_refused(
        column.try_reserve(usize::MAX, 0),
        column.bytes_to_add(usize::MAX, 0),
        usize::MAX,
    );
    column.try_push(b"kept").unwrap();
    for count in huge_counts() {
        assert_refused(column.try_reserve(count, 0), column.bytes_to_add(count, 0), count);
        assert_refused(column.try_reserve(1, count), column.bytes_to_add(1, count), count);
    }
    assert!(column.iter().eq([b"kept"]));
}

#[test]
fn arenas() {
    let arena = Arena::new();
    let kept = arena.try_alloc_str("kept").unwrap();
    for count in huge_counts() {
        assert_refused(arena.try_reserve(count), arena.bytes_to_add(count), count);
        for layout in [1, 4096].into_iter().flat_map(|align| Layout::from_size_align(count, align))
        {
            assert_refused(arena.try_alloc_layout(layout), arena.bytes_to_add(count), count);
        }
    }
    assert_eq!((&*kept, arena.remaining_bytes()), ("kept", 4092));
}

#[test]
fn integer_tables_before_and_after_the_split() {
    for presize in [0, 100_000] {
        let mut map = IntMap::<u32, [u32; 2]>::new();
        map.try_reserve(presize).unwrap();
        map.try_insert(1, [2, 3]).unwrap();
        let mut rows = IntMultiMap::new();
        rows.try_push_batch(&[5_u8]).unwrap();
        for count in huge_counts() {
            assert_refused(map.try_reserve(count), map.bytes_to_add(count), count);
            assert_refused(rows.try_reserve(count), rows.bytes_to_add(count), count);
            assert_refused(HashIndex::try_with_capacity(count), HashIndex::bytes_for(count), count);
        }
        assert!(map.iter().eq([(1, &[2, 3])]) && rows.get(5).eq([0]));
    }
}

#[test]
fn byte_tables() {
    let mut groups = KeyIds::new();
    groups.try_intern(0, b"a key that is not inline").unwrap();
    let mut map = BytesMap::<()>::new();
    for count in huge_counts() {
        assert_refused(groups.try_reserve(count, 0), groups.bytes_to_add(count, 0), count);
        assert_refused(groups.try_reserve(1, count), groups.bytes_to_add(1, count), count);
        assert_refused(map.try_reserve(count, count), map.bytes_to_add(count, count), count);
    }
    assert!(groups.iter().eq([b"a key that is not inline"]) && map.is_empty());
}
