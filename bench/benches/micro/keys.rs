//! Keys for the tables and the toolkit, sparse over 64 bits.

/// Each key as likely as the next, or each doubling of a key's rank as likely as the next, as by Zipf's law.
pub const ORDERS: [&str; 2] = ["shuffled", "skewed"];

/// `rows` keys in one of [`ORDERS`], out of `distinct`.
pub fn keys(rows: usize, distinct: usize, order: &str) -> Vec<u64> {
    let (mut rng, distinct) = (fastrand::Rng::with_seed(1), distinct as f64);
    let mut rank =
        || if order == "skewed" { distinct.powf(rng.f64()) } else { distinct * rng.f64() };
    (0..rows).map(|_| fastrand::Rng::with_seed(rank() as u64).u64(..)).collect()
}
