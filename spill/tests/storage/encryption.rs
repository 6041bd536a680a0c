//! What reaches the disk, and what is accepted back from it.

use std::collections::HashSet;
use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use memweir_spill::*;
use memweir_testing::seeded_rng;

use crate::support::*;

const PAGE: usize = 4 * KIB;

fn overwrite(fixture: &Fixture, offset: usize, bytes: &[u8]) {
    let file = OpenOptions::new().write(true).open(fixture.file()).unwrap();
    file.write_all_at(bytes, offset as u64).unwrap();
    file.sync_all().unwrap();
}

/// Runs `test` with encryption and without, and gives it what is then said of a bad block.
fn with_and_without_encryption(test: impl Fn(&Fixture, &str)) {
    for (encryption, problem) in [(true, "fails authentication"), (false, "fails its checksum")] {
        test(&Fixture::with(Mode::IoUring, SpillConfig { encryption, ..plain() }), problem);
    }
}

#[track_caller]
fn assert_refused(mut reader: SpillReader, expected: &str) {
    let (_, error) = read_prefix(&mut reader, &[]);
    assert!(matches!(error, Some(SpillError::Corrupt { problem, .. }) if problem == expected));
}

#[test]
fn rows_reach_the_disk_in_clear_only_with_encryption_off() {
    let secret = noise(&mut seeded_rng(), 16);
    let blocks = [1, 255, 256, 257, 5000].map(|rows| secret.repeat(rows));
    let compressions = [Compression::None, Compression::Lz4, Compression::Zstd, Compression::None];
    for (mode, compression) in MODES.into_iter().zip(compressions) {
        for encryption in [true, false] {
            let config = SpillConfig { compression, encryption, ..plain() };
            let fixture = Fixture::with(mode, config);
            let space = fixture.space();
            let stream = write(&space, &blocks).unwrap();
            assert_eq!(fixture.on_disk().windows(16).any(|bytes| bytes == secret), !encryption);
            assert_reads(stream.into_reader(&space, 2), &blocks);
        }
    }
}

#[test]
fn padding_shows_neither_old_contents_nor_the_block_s_length() {
    let (fixture, mut stream) = (Fixture::new(Mode::IoUring), SpillStream::default());
    let mut reused = block(&[0xff; PAGE]);
    reused.truncate(1);
    stream.append(&fixture.space(), reused).unwrap();
    let on_disk = fixture.on_disk();
    assert!(!on_disk[..PAGE].windows(8).any(|bytes| bytes == [0xff; 8] || bytes == [0; 8]));
}

#[test]
fn equal_blocks_never_look_alike_on_disk() {
    let (mut seen, zeros) = (HashSet::new(), vec![vec![0; PAGE]; 600]);
    for fixture in [Mode::IoUring, Mode::Threads].map(Fixture::new) {
        // The second round reuses the offsets of the first.
        for _ in 0..2 {
            let (space, other) = (fixture.space(), fixture.space());
            let mut stream = write(&space, &zeros).unwrap();
            let _reader = stream.reader(&space, 0);
            stream.append(&space, block(&zeros[0])).unwrap();
            stream.concat(write(&other, &zeros[..2]).unwrap());
            stream.append(&other, block(&zeros[0])).unwrap();
            stream.append(&space, block(&zeros[0])).unwrap();
            for page in fixture.on_disk().chunks(PAGE).take(stream.blocks()) {
                assert!(seen.insert(page[..16].to_vec()));
            }
            drop((stream, _reader));
            fixture.assert_empty();
        }
    }
    assert_eq!(seen.len(), 4 * 605);
}

#[test]
fn damage_to_a_block_or_its_padding_is_found() {
    with_and_without_encryption(|fixture, problem| {
        let (space, blocks) = (fixture.space(), [vec![7; 100]]);
        let stream = write(&space, &blocks).unwrap();
        let written = fixture.on_disk();
        for offset in [0, 99, 100, PAGE - 1] {
            overwrite(fixture, offset, &[written[offset] ^ 1]);
            assert_refused(stream.reader(&space, 0), problem);
            overwrite(fixture, offset, &[written[offset]]);
            assert_reads(stream.reader(&space, 0), &blocks);
        }
    });
}

#[test]
fn blocks_that_swap_places_are_found() {
    with_and_without_encryption(|fixture, problem| {
        let space = fixture.space();
        let stream = write(&space, &[vec![1; PAGE], vec![2; PAGE]]).unwrap();
        let written = fixture.on_disk();
        overwrite(fixture, 0, &[&written[PAGE..2 * PAGE], &written[..PAGE]].concat());
        assert_refused(stream.reader(&space, 0), problem);
        assert_refused(stream.reader_from(1, &space, 0), problem);
    });
}

#[test]
fn an_older_block_at_the_same_offset_is_found() {
    with_and_without_encryption(|fixture, problem| {
        let space = fixture.space();
        let older = write(&space, &[vec![1; PAGE]]).unwrap();
        let stale = fixture.on_disk();
        drop(older);
        fixture.assert_empty();

        let stream = write(&space, &[vec![2; PAGE]]).unwrap();
        fixture.store.wait_idle();
        overwrite(fixture, 0, &stale[..PAGE]);
        assert_refused(stream.reader(&space, 0), problem);
    });
}

#[test]
fn readers_of_blocks_in_flight_and_of_retried_writes_each_get_clear_bytes() {
    let mut rng = seeded_rng();
    let blocks = patterns(&mut rng, 20, 70 * KIB);
    for mode in MODES {
        let (fixture, other_key) = (Fixture::new(mode), Fixture::new(mode));
        fixture.faults.disturb_completions(rng.u64(..));
        let pause = fixture.faults.pause();
        let mut stream = write(&fixture.space(), &blocks[..10]).unwrap();
        stream.concat(write(&other_key.space(), &blocks[10..]).unwrap());
        std::thread::scope(|scope| {
            for read_ahead in 0..3 {
                let reader = stream.reader(&other_key.space(), read_ahead);
                scope.spawn(|| assert_reads(reader, &blocks));
            }
            drop(pause);
        });
    }
}
