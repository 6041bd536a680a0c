//! What turns a block's bytes into the bytes on disk: compression, then encryption or a checksum.

mod cipher;
mod codec;

pub(super) use cipher::{Cipher, Nonce, Tag};
pub(super) use codec::{Codec, MAX_COMPRESSIBLE_BYTES};
