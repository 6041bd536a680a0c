//! `hook_c_malloc!` against real C code. The sanitizer has a `malloc` of its own.
#![cfg(all(feature = "jemalloc", not(memweir_asan)))]

mod common;

use std::ffi::{CStr, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::thread;

use common::{M, manager, query};

#[global_allocator]
static ALLOC: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
memweir_alloc::hook_c_malloc!();

unsafe extern "C" {
    fn valloc(size: usize) -> *mut c_void;
    fn pvalloc(size: usize) -> *mut c_void;
}

fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

#[test]
fn the_c_library_s_own_allocations_are_charged() {
    let task = query(&manager(100));
    // SAFETY: a C string is copied, read and freed.
    unsafe {
        let copy = task.in_scope(|| black_box(libc::strdup(black_box(c"a row".as_ptr()))));
        assert_eq!((CStr::from_ptr(copy), task.used_bytes()), (c"a row", 32));
        libc::free(copy.cast());
    }
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn zstd_s_workspace_is_charged_and_credited_from_another_thread() {
    let task = query(&manager(100));
    let input: Vec<u8> = (0..M).map(|n| (n % 251) as u8).collect();
    let mut packed = Vec::with_capacity(2 * M);
    let compressor = task.in_scope(|| {
        let mut compressor = zstd::bulk::Compressor::new(3).unwrap();
        compressor.compress_to_buffer(&input, &mut packed).unwrap();
        compressor
    });
    assert!(task.used_bytes() > M / 2);
    thread::spawn(move || drop(compressor)).join().unwrap();
    assert_eq!(task.used_bytes(), 0);
    assert!(zstd::bulk::decompress(&packed, M).unwrap() == input);
}

#[test]
fn every_function_aligns_charges_and_can_be_resized_and_freed() {
    type Allocate = unsafe fn(usize) -> *mut c_void;
    // SAFETY: these calls have no preconditions, but for a valid place to write the result.
    let (page, functions): (usize, [(usize, Allocate); 8]) = unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let functions: [(usize, Allocate); 8] = [
            (16, |size| libc::malloc(size)),
            (16, |size| libc::calloc(size, 1)),
            (16, |size| libc::realloc(null_mut(), size)),
            (256, |size| libc::aligned_alloc(256, size)),
            (128, |size| libc::memalign(100, size)),
            (8192, |size| {
                let mut block = null_mut();
                assert_eq!(libc::posix_memalign(&mut block, 8192, size), 0);
                block
            }),
            (page, |size| valloc(size)),
            (page, |size| pvalloc(size)),
        ];
        (page, functions)
    };
    let task = query(&manager(100));
    let _entered = task.enter();
    for (index, (align, allocate)) in functions.into_iter().enumerate() {
        for size in [0, 1, 500, 5000, M] {
            // SAFETY: each block is used within its usable size, and freed once.
            unsafe {
                let block = black_box(allocate(size));
                let usable = libc::malloc_usable_size(block);
                assert!(!block.is_null() && block.addr().is_multiple_of(align), "{index}");
                assert!(usable >= if index == 7 { size.next_multiple_of(page) } else { size });
                assert!(task.used_bytes() > usable);
                block.write_bytes(9, usable);
                let block = libc::realloc(block, usable + 10_000).cast::<u8>();
                assert_eq!((block.read(), block.add(usable - 1).read()), (9, 9));
                libc::free(block.cast());
            }
            assert_eq!(task.used_bytes(), 0);
        }
    }
}

#[test]
fn edge_cases_behave_as_in_glibc() {
    let task = query(&manager(100));
    let _entered = task.enter();
    // SAFETY: each block is used within its size, and freed once.
    unsafe {
        let refusal = |block: *mut c_void| black_box(block).is_null().then(errno);
        let block = black_box(libc::malloc(100));
        block.write_bytes(9, 100);
        for huge in [usize::MAX, usize::MAX - 16, 1 << 60] {
            assert_eq!(refusal(libc::malloc(huge)), Some(libc::ENOMEM));
            assert_eq!(refusal(libc::calloc(huge, 16)), Some(libc::ENOMEM));
            assert_eq!(refusal(libc::realloc(block, huge)), Some(libc::ENOMEM));
            assert_eq!(refusal(pvalloc(huge)), Some(libc::ENOMEM));
            assert_eq!(libc::posix_memalign(&mut null_mut(), 64, huge), libc::ENOMEM);
        }
        assert_eq!(libc::posix_memalign(&mut null_mut(), 4, 8), libc::EINVAL);
        assert_eq!(refusal(libc::aligned_alloc(24, 8)), Some(libc::EINVAL));
        assert_eq!(block.cast::<u8>().add(99).read(), 9);
        libc::free(block);
        libc::free(black_box(null_mut()));
        assert_eq!((errno(), libc::malloc_usable_size(null_mut())), (libc::EINVAL, 0));

        let zeroed = black_box(libc::calloc(25, 4));
        assert_eq!(zeroed.cast::<[u8; 100]>().read(), [0; 100]);
        assert!(libc::realloc(zeroed, 0).is_null());
    }
    assert_eq!(task.used_bytes(), 0);
}
