//! The records of a sort-based aggregation, and the writer that partitions them.
//!
//! A record's key is four bytes of its group's hash, the group's key after its length, a tag, the
//! sort key of its feed, and a sequence number. So a group's records sort next to each other, feed by
//! feed. The hash decides most comparisons. Distinct rows have no number, so equal ones have equal keys.

use memweir::spill::{OperatorContext, Partitioner, Phase, Record, varint};

use crate::error::Outcome;
use crate::rows::{Encoded, read_varint};

const HASH_BYTES: usize = 4;
const TAG_BYTES: usize = 2;
const SEQUENCE_BYTES: usize = 5;

/// What a record's key takes besides a short group key and a sort key.
pub(super) const OVERHEAD_BYTES: usize = HASH_BYTES + 1 + TAG_BYTES + SEQUENCE_BYTES;

/// What a record holds. A driver writes no states after rows, so this is also the order of its input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    States,
    Row,
    DistinctRow,
}

#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub(super) feed: u16,
    pub(super) kind: Kind,
}

impl Tag {
    pub(super) const MOST_FEEDS: usize = 1 << 14;

    fn to_bytes(self) -> [u8; TAG_BYTES] {
        (self.feed << 2 | self.kind as u16).to_be_bytes()
    }

    fn from_bytes(bytes: [u8; TAG_BYTES]) -> Self {
        let bits = u16::from_be_bytes(bytes);
        let kind = match bits & 3 {
            0 => Kind::States,
            1 => Kind::Row,
            _ => Kind::DistinctRow,
        };
        Self { feed: bits >> 2, kind }
    }

    fn sequence_bytes(self) -> usize {
        if self.kind == Kind::DistinctRow { 0 } else { SEQUENCE_BYTES }
    }
}

/// The parts of a record.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) group: &'a [u8],
    pub(super) tag: Tag,
    /// The feed's own sort key and value.
    pub(super) row: Record<'a>,
}

impl<'a> Entry<'a> {
    #[inline]
    pub(super) fn parse(Record { key, value }: Record<'a>) -> Self {
        let mut rest = &key[HASH_BYTES..];
        let length = read_varint(&mut rest) as usize;
        let (group, rest) = rest.split_at(length);
        let tag = Tag::from_bytes([rest[0], rest[1]]);
        let key = &rest[TAG_BYTES..rest.len() - tag.sequence_bytes()];
        Self { group, tag, row: Record { key, value } }
    }

    fn key_bytes(&self) -> usize {
        let group_bytes = varint::len(self.group.len() as u128) + self.group.len();
        HASH_BYTES + group_bytes + TAG_BYTES + self.row.key.len() + self.tag.sequence_bytes()
    }
}

pub(super) struct RecordWriter<'a> {
    context: &'a OperatorContext,
    partitioner: &'a Partitioner,
    keys: Encoded,
    sequence: u64,
}

impl<'a> RecordWriter<'a> {
    pub(super) fn new(context: &'a OperatorContext, partitioner: &'a Partitioner) -> Self {
        Self { context, partitioner, keys: Encoded::default(), sequence: 0 }
    }

    /// Writes `entry_at(row)` for each of `hashes`, which are those of the groups.
    pub(super) async fn write<'e>(
        &mut self,
        hashes: &[u64],
        entry_at: impl Fn(usize) -> Entry<'e>,
    ) -> Outcome {
        let Self { context, partitioner, keys, sequence } = self;
        let lengths: Vec<usize> = (0..hashes.len()).map(|row| entry_at(row).key_bytes()).collect();
        let bytes: usize = lengths.iter().sum();
        let room = context.reserve(|| bytes).await?;
        context.timed(Phase::Serialise, || {
            keys.begin(lengths.into_iter(), 0);
            for (at, hash) in hashes.iter().enumerate() {
                let Entry { group, tag, row } = entry_at(at);
                keys.push(at, &hash.to_be_bytes()[..HASH_BYTES]);
                keys.push_varint(at, group.len() as u128);
                keys.push(at, group);
                keys.push(at, &tag.to_bytes());
                keys.push(at, row.key);
                keys.push(at, &sequence.to_be_bytes()[size_of::<u64>() - tag.sequence_bytes()..]);
                *sequence += 1;
            }
        });
        drop(room);
        let keys = &*keys;
        partitioner
            .push(hashes, |at| Record { key: keys.get(at), value: entry_at(at).row.value })
            .await
    }
}
