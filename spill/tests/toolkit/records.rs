//! The framing of records in a block.

use memweir_spill::{Block, Record};

#[test]
fn lengths_round_trip_on_both_sides_of_each_header_size() {
    let lengths = [(0, 1), (1, 1), (127, 1), (128, 2), (16_383, 2), (16_384, 3), (1 << 21, 4)];
    let bytes = vec![0xff; 1 << 21];
    for (key_bytes, key_header) in lengths {
        for (value_bytes, value_header) in lengths {
            let record = Record { key: &bytes[..key_bytes], value: &bytes[..value_bytes] };
            let last = Record { key: b"k", value: b"v" };
            let mut block = Block::try_with_capacity(record.max_stored_bytes() + 4).unwrap();
            assert!(block.push_record(record));
            let offset = block.len();
            assert_eq!(offset, key_header + value_header + key_bytes + value_bytes);
            assert!(block.push_record(last));
            assert!(block.records().eq([record, last]));
            assert_eq!(block.record_at(offset), last);
        }
    }
}

#[test]
fn a_record_fills_a_block_exactly_or_changes_nothing() {
    let mut block = Block::try_with_capacity(4096).unwrap();
    assert!(!block.push_record(Record { key: b"", value: &[1; 4094] }));
    assert!(block.is_empty());
    assert!(block.push_record(Record { key: b"", value: &[1; 4091] }));
    assert!(!block.push_record(Record { key: b"k", value: b"" }));
    assert!(block.push_record(Record::default()));
    assert!(!block.push_record(Record::default()));
    assert_eq!((block.remaining(), block.records().count()), (0, 2));
}

#[test]
fn a_record_that_is_cut_short_or_damaged_is_not_given_out() {
    let mut block = Block::try_with_capacity(4096).unwrap();
    assert!(block.push_record(Record { key: &[1; 200], value: &[2; 200] }));
    for len in (0..block.len()).rev() {
        block.truncate(len);
        assert_eq!(block.records().count(), 0);
    }
    assert!(block.append([&[0xff; 9], &[0x7f, 0], &[0xff; 40]]));
    assert!((0..=60).all(|offset| offset == 9 || block.records_from(offset).next().is_none()));
}
