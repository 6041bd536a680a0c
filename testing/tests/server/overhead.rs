//! Resident memory that no task owns.

use std::hint::black_box;

use memmap2::MmapMut;

use crate::support::*;

fn touched(mut mapping: MmapMut) -> MmapMut {
    mapping.fill(1);
    mapping
}

#[test]
fn what_was_granted_can_be_filled_though_nothing_was_touched_meanwhile() {
    alone(|| {
        let runtime = runtime(256);
        // Overhead that is there before the buffers, and overhead that comes after them.
        for (mapped_after, buffer_bytes) in [(0, 4 * MIB), (25, 4 * MIB), (1000, 96 << 10)] {
            let query = runtime.query("buffers").start().unwrap();
            let (mut buffers, mut mapping) = (Vec::<Vec<u8>>::with_capacity(4096), None);
            loop {
                if buffers.len() == mapped_after {
                    mapping = Some(touched(MmapMut::map_anon(66 * MIB).unwrap()));
                    capacity_bytes(&runtime);
                }
                let Ok(_room) = query.try_reserve(buffer_bytes) else { break };
                buffers.push(query.in_scope(|| Vec::with_capacity(buffer_bytes)));
            }
            assert!(mapping.is_some() && query.used_bytes() > 140 * MIB);
            buffers.iter_mut().for_each(|buffer| buffer.extend_from_slice(&vec![1; buffer_bytes]));
            runtime.collect();
            assert!(query.cancellation().is_none());
            assert_stayed_under(256);
        }
    });
}

#[test]
fn unloaded_code_leaves_room_and_comes_back_unchanged() {
    static TABLE: [u8; 16 * MIB] = [7; 16 * MIB];
    let read = || black_box(&TABLE).iter().all(|&byte| byte == 7);
    alone(|| {
        let runtime = runtime(256);
        assert!(read());
        let loaded = capacity_bytes(&runtime);
        runtime.unload_code();
        let gained_bytes = capacity_bytes(&runtime) - loaded;
        assert!((8 * MIB..16 * MIB).contains(&gained_bytes), "{gained_bytes}");
        assert!(read());
        assert!(capacity_bytes(&runtime) < loaded + 4 * MIB);
    });
}

#[test]
fn shared_mappings_count() {
    alone(|| {
        let runtime = runtime(256);
        let first = capacity_bytes(&runtime);
        let (access, flags) = (libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: two new mappings, each of which is this long and is never unmapped.
        unsafe {
            let memfd = libc::memfd_create(c"shared".as_ptr(), 0);
            assert_eq!(libc::ftruncate(memfd, 60 << 20), 0);
            for (flags, file) in [(flags, -1), (libc::MAP_SHARED, memfd)] {
                let start = libc::mmap(std::ptr::null_mut(), 60 * MIB, access, flags, file, 0);
                assert_ne!(start, libc::MAP_FAILED);
                start.write_bytes(1, 60 * MIB);
            }
        }
        assert!((first - capacity_bytes(&runtime)).abs_diff(120 * MIB) < 4 * MIB);
    });
}

#[test]
fn a_mapped_file_does_not_count_whatever_its_name() {
    alone(|| {
        use std::os::unix::ffi::OsStrExt;
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
        std::fs::write(&path, vec![1; 64 * MIB]).unwrap();
        // SAFETY: nothing else changes the file.
        let mapping = unsafe { memmap2::Mmap::map(&std::fs::File::open(path).unwrap()) }.unwrap();
        assert!(mapping.iter().step_by(4096).all(|&byte| byte == 1));
        assert!(capacity_bytes(&runtime(128)) > 85 * MIB);
    });
}

#[test]
fn the_error_says_what_grew() {
    alone(|| {
        let runtime = runtime(128);
        let refusal = || {
            let error =
                runtime.query("innocent").start().unwrap().try_reserve(40 * MIB).unwrap_err();
            assert!(error.limit_report().unwrap().growth.is_some(), "{error}");
            error.to_string()
        };
        let (outside, text) = (black_box(vec![1u8; 80 * MIB]), refusal());
        assert!(text.starts_with("memory outside any task has grown by 8"), "{text}");
        assert!(text.contains("mostly allocated outside any scope"), "{text}");
        drop(outside);
        let (_mapping, text) = (touched(MmapMut::map_anon(80 * MIB).unwrap()), refusal());
        assert!(text.contains("mostly in stacks, mappings or fragmentation"), "{text}");
    });
}

#[test]
fn jemalloc_takes_huge_pages_only_where_they_are_asked_for() {
    let block = black_box(Box::new(0u8));
    let (address, maps) =
        (&raw const *block as usize, std::fs::read_to_string("/proc/self/smaps").unwrap());
    let holds_it = |line: &&str| {
        let (start, rest) = line.split_once('-').unwrap_or_default();
        let [start, end] =
            [start, rest.split(' ').next().unwrap()].map(|hex| usize::from_str_radix(hex, 16));
        start.is_ok_and(|start| end.is_ok_and(|end| (start..end).contains(&address)))
    };
    let flags =
        maps.lines().skip_while(|line| !holds_it(line)).find(|line| line.starts_with("VmFlags"));
    // Where they are never on, jemalloc gives no advice.
    let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let are_possible = mode.is_ok_and(|mode| !mode.contains("[never]"));
    assert_eq!(flags.unwrap().contains(" nh"), are_possible, "{flags:?}");
}
