//! Finding and interning keys a block of rows at a time.
//!
//! Finding a key in a large table takes up to three dependent cache misses: the bucket, the key's
//! entry, and a long key's bytes. Batches make a pass over a block for each, and prefetch what the
//! next pass reads. Whether a key is new is unpredictable, so known and new keys get separate passes.

use std::hint::select_unpredictable;

use memweir_tracker::MemoryError;

use super::{KeyIds, MAX_KEYS, NO_ID};
use crate::maps::hash_index::{IndexBucket, Tag};
use crate::maps::key_store::PackedKey;
use crate::table::{Cursor, SEEK_ROWS};
use crate::{Bucket, PodArray};

/// With fewer keys the table and the entries are in cache, and prefetching costs more than it saves.
const MIN_GUESSED_KEYS: usize = 8192;

/// The row of a block that could not be interned, and why.
type Refusal = (usize, MemoryError);

impl KeyIds {
    /// Replaces the contents of `ids` with the id of `key_at(row)` for each row of `hashes`.
    ///
    /// After a refusal, the rows before the refused one are interned, and `ids` has just theirs.
    /// Running the whole batch again is harmless.
    pub fn try_intern_batch<'k>(
        &mut self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        ids: &mut PodArray<u32>,
    ) -> Result<(), MemoryError> {
        ids.clear();
        ids.try_resize(hashes.len(), 0)?;
        for (first, hashes) in (0..).step_by(SEEK_ROWS).zip(hashes.chunks(SEEK_ROWS)) {
            let block = &mut ids[first..][..hashes.len()];
            let key_at = |row| key_at(first + row);
            let result = match self.len() < MIN_GUESSED_KEYS {
                true => self.intern_in_turn(hashes, key_at, block),
                false => self.intern_in_passes(hashes, key_at, block),
            };
            if let Err((row, error)) = result {
                ids.truncate(first + row);
                return Err(error);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn intern_in_turn<'k>(
        &mut self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        ids: &mut [u32],
    ) -> Result<(), Refusal> {
        for (row, (&hash, id)) in hashes.iter().zip(ids).enumerate() {
            *id = self.try_intern(hash, key_at(row)).map_err(|error| (row, error))?;
        }
        Ok(())
    }

    #[inline(never)]
    fn intern_in_passes<'k>(
        &mut self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        ids: &mut [u32],
    ) -> Result<(), Refusal> {
        let (mut cursors, mut buffer) = ([Cursor::default(); SEEK_ROWS], [0; SEEK_ROWS]);
        for row in self.seek_guesses(hashes, ids, &mut cursors, &mut buffer) {
            if !self.keys.matches(ids[row], &PackedKey::new(key_at(row))) {
                ids[row] = NO_ID;
            }
        }
        let mut are_cursors_stale = self.len() + hashes.len() > MAX_KEYS;
        for row in rows_where(ids, &mut buffer, false) {
            let (cursor, key) = (cursors[row], key_at(row));
            are_cursors_stale |= self.table.is_full_at(cursor);
            // An earlier row with this key would have taken this very slot.
            let is_new =
                !are_cursors_stale && self.table.bucket_at(cursor).is_some_and(Bucket::is_vacant);
            if !is_new {
                ids[row] = self.intern_apart(hashes[row], key).map_err(|error| (row, error))?;
                continue;
            }
            ids[row] = self.keys.len() as u32;
            self.keys.try_push(PackedKey::new(key)).map_err(|error| (row, error))?;
            if let Some(bucket) = self.table.claim_at(cursor, |_| false) {
                *bucket = IndexBucket { tag: Tag::of(hashes[row]), value: ids[row] };
            }
        }
        Ok(())
    }

    /// [`try_intern`](Self::try_intern), kept out of the caller's loop.
    #[inline(never)]
    fn intern_apart(&mut self, hash: u64, key: &[u8]) -> Result<u32, MemoryError> {
        self.try_intern(hash, key)
    }

    /// Like [`guess_ids`](Self::guess_ids), but gives only `NO_ID` while there are few keys.
    #[inline]
    pub(in crate::maps) fn guess_for_intern(&self, hashes: &[u64], ids: &mut [u32]) {
        if self.len() < MIN_GUESSED_KEYS { ids.fill(NO_ID) } else { self.guess_ids(hashes, ids) }
    }

    /// The id of `key`, given its `guess` from [`guess_ids`](Self::guess_ids).
    #[inline(always)]
    pub(in crate::maps) fn confirm(&self, guess: u32, hash: u64, key: &[u8]) -> Option<u32> {
        if guess == NO_ID {
            None
        } else if self.keys.matches(guess, &PackedKey::new(key)) {
            Some(guess)
        } else {
            self.find(hash, key)
        }
    }

    /// For each row of a block, the first id with its tag, which is nearly always its key's, or
    /// else `NO_ID`. It prefetches the stored keys of those ids.
    pub(in crate::maps) fn guess_ids(&self, hashes: &[u64], ids: &mut [u32]) {
        let (mut cursors, mut buffer) = ([Cursor::default(); SEEK_ROWS], [0; SEEK_ROWS]);
        _ = self.seek_guesses(hashes, ids, &mut cursors, &mut buffer);
    }

    /// [`guess_ids`](Self::guess_ids) that leaves each cursor where its search ended, and returns
    /// the rows that have a guess.
    #[inline(always)]
    fn seek_guesses<'b>(
        &self,
        hashes: &[u64],
        ids: &mut [u32],
        cursors: &mut [Cursor; SEEK_ROWS],
        buffer: &'b mut [u8; SEEK_ROWS],
    ) -> impl Iterator<Item = usize> + use<'b> {
        let mut tags = [Tag::of(0); SEEK_ROWS];
        let cursors = &mut cursors[..hashes.len()];
        for ((cursor, tag), &hash) in cursors.iter_mut().zip(&mut tags).zip(hashes) {
            *tag = Tag::of(hash);
            *cursor = self.table.cursor(tag.table_hash());
        }
        self.table.seek(cursors, |row, bucket| bucket.tag == tags[row]);
        for (id, &cursor) in ids.iter_mut().zip(&*cursors) {
            *id = self.table.bucket_at(cursor).map_or(NO_ID, |bucket| {
                self.keys.prefetch_entry(bucket.value);
                select_unpredictable(bucket.is_vacant(), NO_ID, bucket.value)
            });
        }
        let guessed = rows_where(ids, buffer, true);
        if self.keys.has_long_keys() {
            guessed.clone().for_each(|row| self.keys.prefetch_key(ids[row]));
        }
        guessed
    }

    /// Calls `visit` with each row of `hashes`, in order, and the id of `key_at(row)` if any.
    pub fn find_batch<'k>(
        &self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, Option<u32>),
    ) {
        let mut guesses = [NO_ID; SEEK_ROWS];
        for (first, hashes) in (0..).step_by(SEEK_ROWS).zip(hashes.chunks(SEEK_ROWS)) {
            self.guess_ids(hashes, &mut guesses[..hashes.len()]);
            for (row, (&hash, &guess)) in (first..).zip(hashes.iter().zip(&guesses)) {
                visit(row, self.confirm(guess, hash, key_at(row)));
            }
        }
    }
}

/// The rows of a block that have an id, or that lack one, listed in `buffer` without a branch.
#[inline(always)]
fn rows_where<'b>(
    ids: &[u32],
    buffer: &'b mut [u8; SEEK_ROWS],
    has_id: bool,
) -> impl Iterator<Item = usize> + Clone + use<'b> {
    let mut len = 0;
    for (row, &id) in ids.iter().enumerate() {
        buffer[len % SEEK_ROWS] = row as u8;
        len += usize::from((id != NO_ID) == has_id);
    }
    buffer[..len].iter().map(|&row| row.into())
}
