//! Which directory takes the next stripe: each gets a share in proportion to its disk's speed.

/// Written to one directory before the next choice: long enough for writes to merge.
const STRIPE_BYTES: u64 = 1 << 20;
/// The counts are halved when one passes this, so that a disk that was slow is tried again.
const HORIZON_BYTES: u64 = 64 << 20;

/// What is known of a directory's disk.
#[derive(Clone, Copy)]
pub(super) struct Condition {
    pub is_nearly_full: bool,
    pub nanos_per_byte: f64,
}

pub(super) struct Stripes {
    /// What each directory has taken lately.
    taken_bytes: Vec<u64>,
    current: usize,
    stripe_bytes: u64,
}

impl Stripes {
    pub fn new(directories: usize) -> Self {
        Self { taken_bytes: vec![0; directories], current: 0, stripe_bytes: 0 }
    }

    pub fn current(&self) -> usize {
        self.current
    }

    /// The directory to try first. After a full stripe, it is the one that has had the least work.
    pub fn next(&mut self, condition: impl Fn(usize) -> Condition) -> usize {
        if self.stripe_bytes >= STRIPE_BYTES {
            let load = |&index: &usize| {
                let Condition { is_nearly_full, nanos_per_byte } = condition(index);
                (is_nearly_full, (self.taken_bytes[index] as f64 * nanos_per_byte) as u64)
            };
            self.current = (0..self.taken_bytes.len()).min_by_key(load).unwrap_or(0);
            self.stripe_bytes = 0;
        }
        self.current
    }

    /// Counts a block that `directory` took.
    pub fn add(&mut self, directory: usize, bytes: u64) {
        if directory != self.current {
            (self.current, self.stripe_bytes) = (directory, 0);
        }
        self.stripe_bytes += bytes;
        self.taken_bytes[directory] += bytes;
        if self.taken_bytes[directory] > HORIZON_BYTES {
            self.taken_bytes.iter_mut().for_each(|bytes| *bytes /= 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 stripes go to each disk, given whether it is nearly full and its pace.
    fn shares<const N: usize>(stripes: &mut Stripes, disks: [(bool, f64); N]) -> [u32; N] {
        let disks = disks
            .map(|(is_nearly_full, nanos_per_byte)| Condition { is_nearly_full, nanos_per_byte });
        let mut counts = [0; N];
        for _ in 0..1000 {
            let directory = stripes.next(|index| disks[index]);
            stripes.add(directory, STRIPE_BYTES);
            counts[directory] += 1;
        }
        counts
    }

    #[test]
    fn shares_follow_speed_and_a_slow_disk_that_recovers_gets_its_share_back() {
        let stripes = &mut Stripes::new(2);
        let [_, slow] = shares(stripes, [(false, 1.0), (false, 4.0)]);
        assert!((180..220).contains(&slow), "{slow}");
        let [_, hanging] = shares(stripes, [(false, 1.0), (false, 1000.0)]);
        assert!((1..10).contains(&hanging), "{hanging}");
        let [_, recovered] = shares(stripes, [(false, 1.0); 2]);
        assert!((470..560).contains(&recovered), "{recovered}");
    }

    #[test]
    fn a_nearly_full_disk_is_used_only_when_all_are() {
        let [fast, full, slow] = [(false, 1.0), (true, 0.1), (false, 9.0)];
        assert_eq!(shares(&mut Stripes::new(3), [fast, full, slow])[1], 0);
        assert!(shares(&mut Stripes::new(2), [full; 2]).iter().all(|&count| count > 450));
    }
}
