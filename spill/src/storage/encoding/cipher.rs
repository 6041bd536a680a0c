//! Authenticated encryption of blocks in place, or else a checksum.
//!
//! Each store has a random key that is never written anywhere. A block's nonce is its position in
//! the index, and its tag stays in memory. So only the bytes that were written for an entry
//! verify against it: damage, another block and an older one at the same offset all fail.
//!
//! A forked child inherits the key and the count of segments. The store refuses it before it can
//! encrypt, so no nonce repeats there either.

use std::io;

use aegis::aegis128x2::{self, Aegis128X2};
use memweir_tracker::MemoryError;
use ring::aead::{self, Aad, CHACHA20_POLY1305, LessSafeKey, UnboundKey};

use crate::storage::SpillError;

pub(crate) type Tag = [u8; 16];

/// Names one block among all that the process ever spills.
#[derive(Clone, Copy)]
pub(crate) struct Nonce {
    pub segment: u64,
    pub entry: u32,
}

/// Has no `Debug`, so that nothing that holds it can print the key.
pub(crate) enum Cipher {
    /// With AES instructions, as fast as the checksum.
    Aegis(aegis128x2::Key),
    /// Without them, ten times as fast as AEGIS.
    ChaCha(Box<LessSafeKey>),
    Checksum,
}

impl Cipher {
    pub fn new(encrypts: bool) -> Result<Self, SpillError> {
        if encrypts { Self::with_random_key(has_aes()) } else { Ok(Self::Checksum) }
    }

    fn with_random_key(has_aes: bool) -> Result<Self, SpillError> {
        if has_aes {
            return random().map(Self::Aegis);
        }
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, &random::<32>()?).map_err(|_| no_key(None))?;
        Ok(Self::ChaCha(Box::new(LessSafeKey::new(key))))
    }

    pub fn encrypts(&self) -> bool {
        !matches!(self, Self::Checksum)
    }

    /// Encrypts `bytes`, under a `nonce` that has not been used. ChaCha refuses 256 GiB or more.
    pub fn seal(&self, nonce: Nonce, bytes: &mut [u8]) -> Result<Tag, MemoryError> {
        match self {
            Self::Aegis(key) => {
                Ok(Aegis128X2::new(key, &nonce.to_bytes()).encrypt_in_place(bytes, &[]))
            }
            Self::ChaCha(key) => {
                let tag = key.seal_in_place_separate_tag(nonce.into(), Aad::empty(), bytes).ok();
                tag.and_then(|tag| tag.as_ref().try_into().ok())
                    .ok_or(MemoryError::CapacityOverflow)
            }
            Self::Checksum => Ok(checksum(bytes)),
        }
    }

    /// Undoes [`seal`](Self::seal), or says what is wrong with `bytes`.
    pub fn open(&self, nonce: Nonce, bytes: &mut [u8], tag: Tag) -> Result<(), &'static str> {
        let is_intact = match self {
            Self::Aegis(key) => {
                Aegis128X2::new(key, &nonce.to_bytes()).decrypt_in_place(bytes, &tag, &[]).is_ok()
            }
            Self::ChaCha(key) => key
                .open_in_place_separate_tag(nonce.into(), Aad::empty(), tag.into(), bytes, 0..)
                .is_ok(),
            Self::Checksum => checksum(bytes) == tag,
        };
        let problem = if self.encrypts() { "fails authentication" } else { "fails its checksum" };
        is_intact.then_some(()).ok_or(problem)
    }
}

impl Nonce {
    /// Both numbers, in the first 12 of `N` bytes.
    fn to_bytes<const N: usize>(self) -> [u8; N] {
        let mut bytes = [0; N];
        bytes[..8].copy_from_slice(&self.segment.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.entry.to_le_bytes());
        bytes
    }
}

impl From<Nonce> for aead::Nonce {
    fn from(nonce: Nonce) -> Self {
        Self::assume_unique_for_key(nonce.to_bytes())
    }
}

/// Whether the `aegis` crate will find the instructions that it needs.
fn has_aes() -> bool {
    cfg_select! {
        target_arch = "x86_64" => { is_x86_feature_detected!("aes") && is_x86_feature_detected!("avx") }
        target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
        _ => { false }
    }
}

fn random<const N: usize>() -> Result<[u8; N], SpillError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| no_key(error.raw_os_error()))?;
    Ok(bytes)
}

fn no_key(errno: Option<i32>) -> SpillError {
    let cause = errno.map_or(io::ErrorKind::Unsupported.into(), io::Error::from_raw_os_error);
    SpillError::NoKey { cause: cause.into() }
}

fn checksum(bytes: &[u8]) -> Tag {
    u128::from(crc32fast::hash(bytes)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_cipher_opens_only_the_same_bytes_under_the_same_key_and_nonce() {
        for has_aes in [true, false] {
            let [cipher, other] = [(); 2].map(|()| Cipher::with_random_key(has_aes).unwrap());
            let (nonce, mut sealed) = (Nonce { segment: 1 << 40, entry: 511 }, [7; 4096]);
            let tag = cipher.seal(nonce, &mut sealed).unwrap();
            assert!(!sealed.windows(8).any(|bytes| bytes == [7; 8]));
            let open = |cipher: &Cipher, nonce, mut bytes: [u8; 4096]| {
                cipher.open(nonce, &mut bytes, tag).ok().map(|()| bytes)
            };
            assert_eq!(open(&cipher, nonce, sealed), Some([7; 4096]));

            assert_eq!(open(&other, nonce, sealed), None);
            assert_eq!(open(&cipher, Nonce { segment: 0, ..nonce }, sealed), None);
            assert_eq!(open(&cipher, Nonce { entry: 255, ..nonce }, sealed), None);
            sealed[4095] ^= 1;
            assert_eq!(open(&cipher, nonce, sealed), None);
        }
    }
}
