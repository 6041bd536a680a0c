//! An index of dense integer keys that needs no hashing: a bitmap, and a link for each set bit.
//!
//! Keys are looked up with no branch and no comparison, and keys in order are read in order.

use std::hint::select_unpredictable;

use memweir::{MemoryError, PodArray};

use memweir::containers::RowChains;

/// What an index has for a key: a row, or the way to several.
pub(super) type Link = u32;

/// No row.
pub(super) const END: Link = RowChains::END;

/// A page has the bits of the keys that differ only in this many low bits. Only pages with a key exist.
pub(super) const PAGE_BITS: u32 = 10;
const PAGE_WORDS: usize = 1 << (PAGE_BITS - 5);

pub(super) struct RankIndex {
    /// The first key of the first page.
    base: i64,
    /// Where each page starts in `words`. The last entry is for all keys out of range.
    directory: Vec<u32>,
    /// The bits of 32 keys, and the number of bits that are set in earlier words. The first page is
    /// empty, and stands for those that do not exist.
    words: PodArray<[u32; 2]>,
    /// [`END`], and then a link for each key.
    links: Vec<Link>,
}

impl RankIndex {
    /// An index of `rows` keys whose links are all [`END`], unless it would take over `most_bytes`.
    pub(super) fn of<I: Iterator<Item = i64>>(
        keys: impl Fn() -> I,
        rows: usize,
        most_bytes: usize,
    ) -> Result<Option<Self>, MemoryError> {
        // The two lists take four bytes an entry, and the heap may add a quarter.
        let word_bytes = |pages: u64| most_bytes.checked_sub(5 * (pages as usize + rows + 4));
        let (mut least, mut most) = (i64::MAX, i64::MIN);
        for key in keys() {
            (least, most) = (least.min(key), most.max(key));
            if word_bytes(most.abs_diff(least) >> PAGE_BITS).is_none() {
                return Ok(None);
            }
        }
        let base = least >> PAGE_BITS << PAGE_BITS;
        let pages = most.abs_diff(base) >> PAGE_BITS;
        let Some(word_bytes) = word_bytes(pages) else { return Ok(None) };

        let (directory, words) = (vec![0; pages as usize + 2], PodArray::new());
        let mut index = Self { base, directory, words, links: Vec::new() };
        for key in keys() {
            let page = index.page_of(key);
            if index.directory[page] == 0 {
                let start = index.words.len().max(PAGE_WORDS);
                let added_bytes = index.words.bytes_to_add(start + PAGE_WORDS - index.words.len());
                if index.words.allocated_bytes() + added_bytes > word_bytes || start > 1 << 31 {
                    return Ok(None);
                }
                index.words.try_resize(start + PAGE_WORDS, [0; 2])?;
                index.directory[page] = start as u32;
            }
            let word = index.word_of(key);
            index.words[word][0] |= 1 << (key & 31);
        }
        let mut distinct = 0;
        for [bits, rank] in index.words.iter_mut() {
            *rank = distinct;
            distinct += bits.count_ones();
        }
        index.links = vec![END; 1 + distinct as usize];
        Ok(Some(index))
    }

    #[inline(always)]
    fn page_of(&self, key: i64) -> usize {
        ((key.wrapping_sub(self.base) as u64 >> PAGE_BITS) as usize).min(self.directory.len() - 1)
    }

    #[inline(always)]
    fn word_of(&self, key: i64) -> usize {
        self.directory[self.page_of(key)] as usize + (key >> 5) as usize % PAGE_WORDS
    }

    #[inline(always)]
    fn slot_of(&self, key: i64) -> usize {
        let [bits, rank] = self.words[self.word_of(key)];
        // The key's bit is on top, and those of lower keys below it.
        let up_to_key = bits << (31 - (key & 31));
        select_unpredictable(up_to_key >> 31 == 1, rank + up_to_key.count_ones(), 0) as usize
    }

    #[inline(always)]
    pub(super) fn find(&self, key: i64) -> Link {
        self.links[self.slot_of(key)]
    }

    /// The link of one of the keys that it was made of.
    #[inline(always)]
    pub(super) fn link_mut(&mut self, key: i64) -> &mut Link {
        let slot = self.slot_of(key);
        &mut self.links[slot]
    }

    pub(super) fn links_mut(&mut self) -> &mut [Link] {
        &mut self.links[1..]
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        4 * (self.directory.len() + self.links.len()) + self.words.allocated_bytes()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_finds_its_keys_and_no_others_anywhere_in_the_range_of_integers() {
        let mut rng = memweir_testing::seeded_rng();
        for least in [i64::MIN, -20_000, 77, i64::MAX - 40_000] {
            // Some pages between the two clusters have no key.
            let mut key = || least + rng.i64(0..=5000) + 35_000 * rng.i64(0..2);
            let links: HashMap<i64, u32> = (0..3000).map(|row| (key(), row)).collect();
            let mut index = RankIndex::of(|| links.keys().copied(), 3000, 48_000).unwrap().unwrap();
            links.iter().for_each(|(&key, &row)| *index.link_mut(key) = row);
            let near = (-3000..43_000).map(|offset| least.wrapping_add(offset));
            for key in near.chain([i64::MIN, -1, 0, i64::MAX]) {
                assert_eq!(index.find(key), links.get(&key).copied().unwrap_or(END), "{key}");
            }
        }
    }

    #[test]
    fn sparse_keys_get_none() {
        for step in [1 << 10, 1 << 20, i64::MAX] {
            let keys = || (0..1000i64).map(|row| row.wrapping_mul(step));
            assert!(RankIndex::of(keys, 1000, 16_000).unwrap().is_none(), "{step}");
        }
        assert!(RankIndex::of(std::iter::empty, 0, 16_000).unwrap().is_none());
    }
}
