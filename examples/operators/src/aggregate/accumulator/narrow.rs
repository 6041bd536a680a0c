//! The integers of written states, narrowed by the range of their column.
//!
//! A number takes 1, 2, 4, 8 or 17 bytes, and the low bits of its first byte say which. All numbers
//! that are written together take the same width, so the branch on it is predictable, unlike the
//! branches on a varint's length.

use crate::rows::Encoded;

/// The most that a number takes.
pub(super) const NUMBER_BYTES: usize = 17;

const TAG_OF_17: u8 = 0b111;

/// Appends each of `numbers` to its row of `out`.
pub(super) fn write_numbers(numbers: impl Iterator<Item = i128> + Clone, out: &mut Encoded) {
    let magnitudes = numbers.clone().fold(0, |bits, number| bits | (number ^ (number >> 127)));
    let rows = numbers.enumerate();
    // The width in two's complement, with the sign.
    match 129 - magnitudes.leading_zeros() {
        ..=6 => rows.for_each(|(row, it)| out.push(row, &[(it as u8) << 2])),
        7..=14 => rows.for_each(|(row, it)| out.push(row, &((it as u16) << 2 | 1).to_le_bytes())),
        15..=30 => rows.for_each(|(row, it)| out.push(row, &((it as u32) << 2 | 2).to_le_bytes())),
        31..=61 => rows.for_each(|(row, it)| out.push(row, &((it as u64) << 3 | 3).to_le_bytes())),
        _ => rows.for_each(|(row, it)| {
            out.push(row, &[TAG_OF_17]);
            out.push(row, &it.to_le_bytes());
        }),
    }
}

/// Takes a number off the front of `state`, or 0 if there is none.
#[inline(always)]
pub(super) fn read_number(state: &mut &[u8]) -> i128 {
    let tag = state.first().copied().unwrap_or(0);
    match tag & 0b111 {
        0 | 4 => (i8::from_le_bytes(take(state)) >> 2).into(),
        1 | 5 => (i16::from_le_bytes(take(state)) >> 2).into(),
        2 | 6 => (i32::from_le_bytes(take(state)) >> 2).into(),
        3 => (i64::from_le_bytes(take(state)) >> 3).into(),
        _ => {
            state.split_off_first();
            i128::from_le_bytes(take(state))
        }
    }
}

#[inline(always)]
fn take<const BYTES: usize>(state: &mut &[u8]) -> [u8; BYTES] {
    let Some((bytes, rest)) = state.split_first_chunk() else { return [0; BYTES] };
    *state = rest;
    *bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_takes_the_width_of_its_widest_number() {
        for bit in 0..128 {
            let most = i128::MAX >> (127 - bit);
            let bytes = [(5, 1), (13, 2), (29, 4), (60, 8)].iter().find(|it| bit <= it.0);
            for numbers in [[most, 0, -1], [0, -1, !most]] {
                let mut out = Encoded::default();
                out.begin([NUMBER_BYTES; 3].into_iter(), 0);
                write_numbers(numbers.into_iter(), &mut out);
                for (mut state, number) in out.iter().zip(numbers) {
                    assert_eq!(state.len(), bytes.map_or(NUMBER_BYTES, |it| it.1));
                    assert_eq!((read_number(&mut state), state.len()), (number, 0));
                }
            }
        }
    }
}
