//! The first 24 bytes of a key, as numbers that compare as the bytes do.

pub(super) type Prefix = [u64; 3];

pub(super) const PREFIX_BYTES: usize = size_of::<Prefix>();
pub(super) const LAST_PREFIX: Prefix = [u64::MAX; 3];

/// A short key is padded with zeros.
#[inline(always)]
pub(super) fn prefix_of(key: &[u8]) -> Prefix {
    [word_at(key, 0), word_at(key, 8), word_at(key, 16)]
}

/// Eight bytes of `key` from `start`, padded with zeros.
#[inline(always)]
pub(super) fn word_at(key: &[u8], start: usize) -> u64 {
    let rest = key.get(start..).unwrap_or_default();
    match (rest.first_chunk(), key.last_chunk()) {
        (Some(bytes), _) => u64::from_be_bytes(*bytes),
        _ if rest.is_empty() => 0,
        (None, Some(last)) => u64::from_be_bytes(*last) << (8 * (8 - rest.len())),
        (None, None) => match (rest.first_chunk(), rest.last_chunk()) {
            (Some(first), Some(last)) => {
                u64::from(u32::from_be_bytes(*first)) << 32
                    | u64::from(u32::from_be_bytes(*last)) << (8 * (8 - rest.len()))
            }
            _ => rest.iter().zip([56, 48, 40]).map(|(&byte, shift)| u64::from(byte) << shift).sum(),
        },
    }
}
