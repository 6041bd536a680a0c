//! A reusable buffer of byte rows that is filled one column at a time.

/// Each row has room set aside for it, and a cursor at the end of what it holds so far.
#[derive(Debug, Default)]
pub(crate) struct Encoded {
    pub(super) bytes: Vec<u8>,
    /// Start and cursor.
    pub(super) spans: Vec<(usize, usize)>,
}

/// A buffer that one huge row blew up is not kept.
const KEPT_BYTES: usize = 1 << 20;

impl Encoded {
    /// Starts over with a row for each of `room`, whose first `filled` bytes count as written.
    /// Their contents are whatever was there before.
    pub(crate) fn begin(&mut self, room: impl Iterator<Item = usize>, filled: usize) {
        let mut total = 0;
        self.spans.clear();
        self.spans.extend(room.map(|bytes| {
            total += bytes;
            (total - bytes, total - bytes + filled)
        }));
        if self.bytes.len() < total || self.bytes.len() > total.max(KEPT_BYTES) {
            self.bytes = Vec::new();
            self.bytes = vec![0; total + total.min(KEPT_BYTES) / 8];
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.spans.len()
    }

    /// The room of all rows together.
    pub(crate) fn total_bytes(&self) -> usize {
        self.spans.last().map_or(0, |&(_, end)| end)
    }

    #[inline(always)]
    pub(crate) fn get(&self, row: usize) -> &[u8] {
        let (start, end) = self.spans[row];
        &self.bytes[start..end]
    }

    pub(crate) fn get_mut(&mut self, row: usize) -> &mut [u8] {
        let (start, end) = self.spans[row];
        &mut self.bytes[start..end]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.spans.iter().map(|&(start, end)| &self.bytes[start..end])
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, row: usize, value: &[u8]) {
        let cursor = &mut self.spans[row].1;
        self.bytes[*cursor..*cursor + value.len()].copy_from_slice(value);
        *cursor += value.len();
    }

    /// Seven bits a byte, low bits first.
    #[inline(always)]
    pub(crate) fn push_varint(&mut self, row: usize, mut value: u128) {
        let mut cursor = self.spans[row].1;
        while value >= 0x80 {
            self.bytes[cursor] = value as u8 | 0x80;
            (cursor, value) = (cursor + 1, value >> 7);
        }
        self.bytes[cursor] = value as u8;
        self.spans[row].1 = cursor + 1;
    }
}

pub(super) fn varint_bytes(value: usize) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

/// Takes a number that [`Encoded::push_varint`] wrote off the front of `bytes`.
#[inline(always)]
pub(crate) fn read_varint(bytes: &mut &[u8]) -> u128 {
    match **bytes {
        [low, ref rest @ ..] if low < 0x80 => {
            *bytes = rest;
            low.into()
        }
        [low, high, ref rest @ ..] if high < 0x80 => {
            *bytes = rest;
            (u32::from(high) << 7 | u32::from(low & 0x7f)).into()
        }
        _ => read_long_varint(bytes),
    }
}

#[inline(never)]
fn read_long_varint(bytes: &mut &[u8]) -> u128 {
    let length = bytes.iter().position(|&byte| byte < 0x80).map_or(bytes.len(), |last| last + 1);
    let (digits, rest) = bytes.split_at(length);
    *bytes = rest;
    digits.iter().rev().fold(0, |value, &byte| value << 7 | u128::from(byte & 0x7f))
}
