//! Unsigned LEB128 numbers: seven bits a byte, low bits first, with the top bit set in all bytes but
//! the last.
//!
//! A [`Record`](crate::Record)'s lengths use this encoding, and an operator can use it inside its
//! keys and values.
//!
//! ```
//! use memweir_spill::varint;
//!
//! let mut buffer = [0; varint::len(300)];
//! assert_eq!(varint::write(300, &mut buffer), 2);
//! assert_eq!(varint::read(&mut &buffer[..]), Some(300));
//! assert_eq!(varint::read(&mut &buffer[..1]), None);
//! ```

/// The bytes that [`write()`] takes for `value`.
#[inline]
pub const fn len(value: u128) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

/// Writes `value` at the start of `out`, and returns its length.
///
/// # Panics
/// If `out` is shorter than [`len(value)`](len).
#[inline(always)]
pub fn write(mut value: u128, out: &mut [u8]) -> usize {
    // `unsigned_varint` encodes only to a buffer of its own, and the copy costs more than this loop.
    let mut at = 0;
    while value >= 0x80 {
        out[at] = value as u8 | 0x80;
        (at, value) = (at + 1, value >> 7);
    }
    out[at] = value as u8;
    at + 1
}

/// Takes a number off the front of `bytes`. Returns `None`, and takes nothing, if it is cut short or
/// is longer than [`write()`] would make it.
#[inline(always)]
pub fn read(bytes: &mut &[u8]) -> Option<u128> {
    let value;
    (value, *bytes) = unsigned_varint::decode::u128(bytes).ok()?;
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_trip_on_both_sides_of_every_bit() {
        for value in (0..128).flat_map(|bit| [(1 << bit) - 1, 1 << bit]).chain([u128::MAX]) {
            let mut buffer = [0xff; 20];
            let written = write(value, &mut buffer);
            let mut rest = &buffer[..];
            assert_eq!((written, read(&mut rest)), (len(value), Some(value)));
            assert_eq!(rest.len(), buffer.len() - written);
            assert_eq!(read(&mut &buffer[..written - 1]), None);
        }
    }
}
