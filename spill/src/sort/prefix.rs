//! The first 24 bytes of a key, as numbers that compare as the bytes do.

pub(super) type Prefix = (u128, u64);

pub(super) const LAST_PREFIX: Prefix = (u128::MAX, u64::MAX);

/// A short key is padded with zeros.
#[inline]
pub(super) fn prefix_of(key: &[u8]) -> Prefix {
    let word = |start: usize| match (key.get(start..), key.last_chunk::<8>()) {
        (Some(rest), _) if rest.len() >= 8 => {
            rest.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
        }
        (None | Some([]), _) => 0,
        (Some(rest), Some(last)) => u64::from_be_bytes(*last) << (8 * (8 - rest.len())),
        (Some(rest), None) => {
            rest.iter().zip((0..8).rev()).map(|(&byte, at)| u64::from(byte) << (8 * at)).sum()
        }
    };
    (u128::from(word(0)) << 64 | u128::from(word(8)), word(16))
}
