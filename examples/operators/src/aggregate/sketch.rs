//! Estimates how many distinct hashes there have been, to about 3%: HyperLogLog.

const REGISTER_BITS: u32 = 10;

pub(super) struct DistinctSketch(Box<[u8; 1 << REGISTER_BITS]>);

impl DistinctSketch {
    pub(super) fn new() -> Self {
        Self(Box::new([0; 1 << REGISTER_BITS]))
    }

    pub(super) fn add(&mut self, hashes: &[u64]) {
        for &hash in hashes {
            let register = &mut self.0[(hash >> (64 - REGISTER_BITS)) as usize];
            let rank = hash.trailing_zeros() as u8 + 1;
            if rank > *register {
                *register = rank;
            }
        }
    }

    /// It has no correction for small counts, which it overstates as up to about 700.
    pub(super) fn estimate(&self) -> usize {
        let registers = self.0.len() as f64;
        let harmonic_sum: f64 = self.0.iter().map(|&rank| 0.5f64.powi(rank.into())).sum();
        (0.7213 * registers * registers / harmonic_sum) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_do_not_count() {
        let mut rng = fastrand::Rng::with_seed(7);
        let hashes: Vec<u64> = (0..100_000).map(|_| rng.u64(..)).collect();
        let mut sketch = DistinctSketch::new();
        (0..3).for_each(|_| sketch.add(&hashes));
        assert!((90_000..110_000).contains(&sketch.estimate()), "{}", sketch.estimate());
    }
}
