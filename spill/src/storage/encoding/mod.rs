//! What turns a block's bytes into the bytes on disk: compression, then encryption or a checksum.

mod cipher;
mod codec;
mod lz4;
mod payoff;

pub(super) use cipher::{Cipher, Nonce, Tag};
pub(super) use codec::Codec;
pub(super) use payoff::Payoff;

/// Larger blocks are stored as they are, which bounds what a codec needs.
pub(super) const MAX_COMPRESSIBLE_BYTES: usize = 1 << 20;
