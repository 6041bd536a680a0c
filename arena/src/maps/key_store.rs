//! Byte keys by id, 16 bytes each.
//!
//! An entry is the key's length, its first four bytes, and then either its next eight bytes or the
//! address of the whole key in the arena. A key of up to 12 bytes thus needs no other memory and
//! compares as two words; most mismatches of a longer one are found without reading the arena.

use std::alloc::Layout;
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable};
use memweir_alloc::prefetch;
use memweir_tracker::MemoryError;

use crate::hash::covering_words;
use crate::{Arena, PodArray, bytes_equal};

const INLINE_BYTES: usize = 12;

/// Both words are little-endian in memory, so an inline key is bytes `4..4 + len` of the entry.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KeyEntry {
    len_and_prefix: u64,
    suffix_or_address: u64,
}

impl KeyEntry {
    /// Packs a key with a few overlapping loads, zero-padded. A long key's address is left zero.
    #[inline(always)]
    fn pack(key: &[u8]) -> Self {
        let len = key.len();
        let (prefix, suffix) =
            if let (Some(first), Some(last)) = (key.first_chunk(), key.last_chunk()) {
                let suffix = match key.last_chunk() {
                    _ if len > INLINE_BYTES => 0,
                    Some(last) => u64::from_le_bytes(*last) >> (8 * (INLINE_BYTES - len)),
                    None => u64::from(u32::from_le_bytes(*last)) >> (8 * (8 - len)),
                };
                (u32::from_le_bytes(*first), suffix)
            } else if len > 0 {
                let byte = |at: usize| u32::from(key[at]) << (8 * at);
                (byte(0) | byte(len / 2) | byte(len - 1), 0)
            } else {
                (0, 0)
            };
        let len_and_prefix = u64::from(len as u32) | u64::from(prefix) << 32;
        Self { len_and_prefix: len_and_prefix.to_le(), suffix_or_address: suffix.to_le() }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        u64::from_le(self.len_and_prefix) as u32 as usize
    }
}

/// A key that is ready to be compared with stored ones, or stored.
#[derive(Clone, Copy)]
pub(super) struct PackedKey<'k> {
    entry: KeyEntry,
    bytes: &'k [u8],
}

impl<'k> PackedKey<'k> {
    #[inline(always)]
    pub(super) fn new(bytes: &'k [u8]) -> Self {
        Self { entry: KeyEntry::pack(bytes), bytes }
    }
}

#[derive(Default)]
pub(super) struct KeyStore {
    /// An entry longer than `INLINE_BYTES` has the address of that many bytes in `arena`.
    entries: PodArray<KeyEntry>,
    arena: Arena,
    key_bytes: usize,
}

// SAFETY: `Arena` is not `Sync` because it allocates through `&self`. This arena is private, and
// only `&mut self` methods allocate in it. `&self` methods call its size getters, which only read.
unsafe impl Sync for KeyStore {}

impl KeyStore {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn key_bytes(&self) -> usize {
        self.key_bytes
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn key(&self, id: u32) -> &[u8] {
        let entry = &self.entries[id as usize];
        if entry.len() <= INLINE_BYTES {
            return &bytemuck::bytes_of(entry)[4..][..entry.len()];
        }
        let first = ptr::with_exposed_provenance(entry.suffix_or_address as usize);
        // SAFETY: `try_push` copied `len` bytes to this address in the arena. They are never
        // written again, and the arena is reset only together with the entries.
        unsafe { slice::from_raw_parts(first, entry.len()) }
    }

    #[inline(always)]
    pub(super) fn matches(&self, id: u32, key: &PackedKey<'_>) -> bool {
        let entry = &self.entries[id as usize];
        entry.len_and_prefix == key.entry.len_and_prefix
            && if key.bytes.len() <= INLINE_BYTES {
                entry.suffix_or_address == key.entry.suffix_or_address
            } else {
                bytes_equal(self.key(id), key.bytes)
            }
    }

    /// Stores a key under the next id.
    #[inline(always)]
    pub(super) fn try_push(&mut self, key: PackedKey<'_>) -> Result<(), MemoryError> {
        let PackedKey { mut entry, bytes } = key;
        // The entry is reserved first, because a copy in the arena cannot be undone.
        self.entries.try_reserve(1)?;
        if bytes.len() > INLINE_BYTES {
            u32::try_from(bytes.len()).map_err(|_| MemoryError::CapacityOverflow)?;
            entry.suffix_or_address = self.try_copy(bytes)?.expose_provenance() as u64;
        }
        self.entries.try_push(entry)?;
        self.key_bytes += bytes.len();
        Ok(())
    }

    /// Copies a key to the arena.
    #[inline(always)]
    fn try_copy(&mut self, key: &[u8]) -> Result<*const u8, MemoryError> {
        let Some(words) = covering_words(key) else {
            return Ok(self.arena.try_alloc_slice(key)?.as_ptr());
        };
        let copy = self.arena.try_alloc_layout(Layout::for_value(key))?.as_ptr();
        for (at, word) in words {
            // SAFETY: the word was read at this offset of `key`, and the new block is as long as
            // `key`. The words cover it, so all of it is initialised.
            unsafe { copy.add(at).cast::<u128>().write_unaligned(word) };
        }
        Ok(copy)
    }

    /// Whether any key may be in the arena.
    #[inline]
    pub(super) fn has_long_keys(&self) -> bool {
        self.arena.allocated_bytes() > 0
    }

    /// Starts loading an entry. `id` may be out of range.
    #[inline(always)]
    pub(super) fn prefetch_entry(&self, id: u32) {
        prefetch(self.entries.as_ptr().wrapping_add(id as usize).cast());
    }

    /// Reads an entry, and starts loading its key if that is in the arena.
    #[inline(always)]
    pub(super) fn prefetch_key(&self, id: u32) {
        if let Some(entry) = self.entries.get(id as usize)
            && entry.len() > INLINE_BYTES
        {
            let first = ptr::without_provenance::<u8>(entry.suffix_or_address as usize);
            prefetch(first);
            prefetch(first.wrapping_add(entry.len() - 1));
        }
    }

    pub(super) fn try_reserve(&mut self, keys: usize, key_bytes: usize) -> Result<(), MemoryError> {
        self.entries.try_reserve(keys)?;
        // Short keys never reach the arena. If the average key is short, it grows on demand.
        if key_bytes > keys.saturating_mul(INLINE_BYTES) {
            self.arena.try_reserve(key_bytes)?;
        }
        Ok(())
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.entries.allocated_bytes() + self.arena.allocated_bytes()
    }

    pub(super) fn bytes_to_add(&self, keys: usize, key_bytes: usize) -> usize {
        let long_key_bytes = if key_bytes > INLINE_BYTES { key_bytes } else { 0 };
        self.entries.bytes_to_add(keys).saturating_add(self.arena.bytes_to_add(long_key_bytes))
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.arena.reset();
        self.key_bytes = 0;
    }
}
