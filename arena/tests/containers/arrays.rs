use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, catch_unwind};

use memweir_arena::{Pod, PodArray, StringColumn};
use memweir_tracker::untracked;

use crate::trial::Trial;

fn behaves_like_vec<T: Pod + PartialEq + Debug>(align: usize, item: fn(u64) -> T) {
    Trial::at_every_failure(|trial| {
        let empty = trial.grow(0, || PodArray::<T>::try_with_alignment(0, align));
        let (mut array, mut twin) = (empty.unwrap(), Vec::new());
        for _ in 0..60 {
            let (count, first) = (trial.size(3000), trial.rng.u64(..));
            let items: Vec<T> = (0..count as u64).map(|offset| item(first ^ offset)).collect();
            let (len, bound) = (twin.len(), array.bytes_to_add(count));
            match trial.rng.u8(..7) {
                0 => {
                    _ = trial.grow(bound, || {
                        items.iter().try_for_each(|&item| {
                            array.try_push(item).map(|()| untracked(|| twin.push(item)))
                        })
                    });
                }
                1 if trial.grow(bound, || array.try_extend_from_slice(&items)).is_some() => {
                    twin.extend(items);
                }
                2 if trial.grow(bound, || array.try_extend(items.iter().copied())).is_some() => {
                    twin.extend(items);
                }
                3 if trial.grow(bound, || array.try_resize(len + count, item(first))).is_some() => {
                    twin.resize(len + count, item(first));
                }
                4 if trial.grow(bound, || array.try_reserve(count)).is_some() => {
                    assert!(array.capacity() >= len + count);
                    assert_eq!(array.bytes_to_add(count), 0);
                }
                5 => {
                    array.truncate(count);
                    twin.truncate(count);
                }
                6 => assert_eq!(array.pop(), twin.pop()),
                _ => {}
            }
            assert_eq!(*array, *twin);
            assert!(array.as_ptr().is_aligned() && array.as_ptr().addr().is_multiple_of(align));
            trial.assert_charged(array.allocated_bytes());
        }
    });
}

#[test]
fn pod_array_behaves_like_vec() {
    behaves_like_vec(1, |n| n);
}

#[test]
fn pod_array_of_odd_sized_items_behaves_like_vec() {
    behaves_like_vec(1, |n| [n as u8, (n >> 8) as u8, 7]);
}

#[test]
fn aligned_pod_array_behaves_like_vec() {
    behaves_like_vec(64, |n| n as u8);
    behaves_like_vec(512, |n| n as u8);
    behaves_like_vec(4096, |n| n as u8);
    behaves_like_vec(8192, |n| n as u16);
}

#[test]
fn the_bound_holds_from_chunks_to_mappings() {
    Trial::once(|trial| {
        for steps_mib in [&[20, 40, 100, 300][..], &[20, 300], &[300]] {
            let mut array = PodArray::<u8>::new();
            trial.grow(usize::MAX, || array.try_push(42)).unwrap();
            let bound = array.bytes_to_add(300 << 20);
            trial.grow(bound, || steps_mib.iter().try_for_each(|mib| array.try_reserve(mib << 20)));
            assert_eq!((&*array, array.capacity()), (&[42][..], 512 << 20));
            trial.assert_charged(array.allocated_bytes());
        }
    });
}

#[test]
fn clear_keeps_the_block() {
    let mut array = PodArray::try_from(&[1_u32; 500][..]).unwrap();
    let before = (array.as_ptr(), array.capacity());
    array.clear();
    assert!(array.is_empty());
    array.try_resize(500, 2).unwrap();
    assert_eq!((array.as_ptr(), array.capacity()), before);
    assert_eq!(array.try_clone().unwrap(), array);
}

#[test]
fn an_iterator_that_lies_adds_only_items_that_it_gave() {
    struct Claims(usize, std::ops::Range<u32>);
    impl Iterator for Claims {
        type Item = u32;
        fn next(&mut self) -> Option<u32> {
            self.1.next()
        }
        fn size_hint(&self) -> (usize, Option<usize>) {
            (self.0, Some(self.0))
        }
    }
    impl ExactSizeIterator for Claims {}

    let mut array = PodArray::new();
    array.try_extend(Claims(1000, 0..2)).unwrap();
    array.try_extend(Claims(3, 10..100_000)).unwrap();
    assert_eq!(*array, [0, 1, 10, 11, 12]);
}

#[test]
fn an_iterator_that_panics_adds_nothing() {
    let mut array = PodArray::try_from(&[9_u32][..]).unwrap();
    let items = (0..100).inspect(|&item| assert!(item < 50));
    assert!(catch_unwind(AssertUnwindSafe(|| array.try_extend(items))).is_err());
    assert_eq!(*array, [9]);
}

#[test]
fn bytes_are_handed_over_without_a_copy_and_stay_charged() {
    fn owner(
        bytes: impl AsRef<[u8]> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Box<dyn AsRef<[u8]>> {
        Box::new(bytes)
    }
    Trial::once(|trial| {
        let array =
            trial.grow(usize::MAX, || PodArray::try_from(&[0x0101_u16, 0x0202][..])).unwrap();
        let (address, charged) = (array.as_ptr().addr(), array.allocated_bytes());
        let owner = owner(array.into_bytes());
        let bytes = (*owner).as_ref();
        assert_eq!((bytes, bytes.as_ptr().addr()), (&[1, 1, 2, 2][..], address));
        trial.assert_charged(charged);
    });
}

#[test]
fn string_column_behaves_like_a_vec_of_vecs() {
    Trial::at_every_failure(|trial| {
        let (mut column, mut twin) = (StringColumn::new(), Vec::new());
        for _ in 0..30 {
            let keys: Vec<_> = (0..trial.size(200)).map(|_| trial.key()).collect();
            let bound = column.bytes_to_add(keys.len(), keys.iter().map(Vec::len).sum());
            trial.grow(bound, || {
                keys.into_iter().try_for_each(|key| {
                    column.try_push(&key).map(|()| untracked(|| twin.push(key)))
                })
            });
            if trial.rng.u8(..5) == 0 {
                let len = trial.size(400);
                column.truncate(len);
                twin.truncate(len);
            }
            assert_eq!((column.len(), column.is_empty()), (twin.len(), twin.is_empty()));
            assert!(column.iter().eq(&twin));
            assert!((0..twin.len()).all(|index| column[index] == twin[index]));
            assert_eq!((column.get(twin.len()), column.get(usize::MAX)), (None, None));
            assert_eq!(column.bytes(), twin.concat());
            trial.assert_charged(column.allocated_bytes());
        }
    });
}

#[test]
fn string_column_parts_are_offsets_from_zero() {
    let mut column = StringColumn::new();
    for value in ["ab", "", "c"] {
        column.try_push(value.as_bytes()).unwrap();
    }
    let (offsets, bytes) = column.into_parts();
    assert_eq!((&*offsets, &*bytes), (&[0, 2, 2, 3][..], &b"abc"[..]));
}
