//! The workload that needs a process of its own, because it compares global allocators.

pub mod os;

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Instant;

/// Formats a million lines, splits them into strings and groups those by the first. Prints the
/// seconds that it took and the process's peak resident bytes.
pub fn group_lines() -> Result<(), Box<dyn std::error::Error>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    let mut groups = HashMap::<String, Vec<String>>::new();
    for number in 0..1_000_000 {
        let (user, item, price) = (rng.u32(..50_000), rng.u32(..1_000_000), rng.f32() * 500.0);
        let line = format!("user-{user},{number},/shop/items/{item}/details,{price:.2},ok");
        let mut fields = line.split(',').map(String::from);
        groups.entry(fields.next().unwrap_or_default()).or_default().extend(fields);
    }
    drop(black_box(groups));
    let seconds = start.elapsed().as_secs_f64();
    println!("{seconds} {}", os::peak_resident_bytes()?);
    Ok(())
}
