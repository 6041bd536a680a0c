//! Sorts generated visits in one way, and prints the seconds that it took and its peak resident bytes.
//!
//! The arguments are the sorter, the number of visits, and its size: memweir's process limit in
//! bytes, or the items in one of a peer's runs.

use std::error::Error;
use std::io::{self, Read, Write};
use std::time::Instant;

use memweir::CollectionsExt;
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Visit {
    user: u64,
    time: u32,
    page: String,
}

impl extsort::Sortable for Visit {
    fn encode<W: Write>(&self, writer: &mut W) -> io::Result<()> {
        writer.write_all(&self.user.to_le_bytes())?;
        writer.write_all(&self.time.to_le_bytes())?;
        writer.write_all(&(self.page.len() as u32).to_le_bytes())?;
        writer.write_all(self.page.as_bytes())
    }

    fn decode<R: Read>(reader: &mut R) -> io::Result<Self> {
        let (mut user, mut time, mut len) = ([0; 8], [0; 4], [0; 4]);
        reader.read_exact(&mut user)?;
        reader.read_exact(&mut time)?;
        reader.read_exact(&mut len)?;
        let mut page = vec![0; u32::from_le_bytes(len) as usize];
        reader.read_exact(&mut page)?;
        let page = String::from_utf8(page).map_err(io::Error::other)?;
        Ok(Self { user: u64::from_le_bytes(user), time: u32::from_le_bytes(time), page })
    }
}

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn check<T: Ord, E: Error + 'static>(
    sorted: impl Iterator<Item = Result<T, E>>,
    count: usize,
) -> Outcome {
    let (mut last, mut seen) = (None, 0);
    for item in sorted {
        let item = Some(item?);
        assert!(last <= item);
        (last, seen) = (item, seen + 1);
    }
    assert_eq!(seen, count);
    Ok(())
}

fn with_memweir<T: Ord + memweir::collections::Item>(
    items: impl ExactSizeIterator<Item = T>,
    limit_bytes: usize,
) -> Outcome {
    let runtime = memweir::Runtime::builder().memory_limit(limit_bytes).build()?;
    let (mut sorter, count) = (runtime.query("sort").start()?.sorter(), items.len());
    for item in items {
        sorter.push(item)?;
    }
    check(sorter.finish()?, count)
}

fn in_a_vec<T: Ord>(items: impl Iterator<Item = T>) -> Outcome {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    let count = items.len();
    check(items.into_iter().map(io::Result::Ok), count)
}

fn main() -> Outcome {
    let [_, sorter, count, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected a sorter, a number of visits and a size".into());
    };
    let (count, size): (usize, usize) = (count.parse()?, size.parse()?);
    let (mut rng, mut number_rng) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(2));
    let numbers = (0..count).map(|_| number_rng.u64(..));
    let visits = (0..count).map(|_| Visit {
        user: rng.u64(..1_000_000),
        time: rng.u32(..),
        page: format!("/shop/items/{}", rng.u32(..1_000_000)),
    });
    let start = Instant::now();
    match sorter.as_str() {
        "memweir" => with_memweir(visits, size)?,
        "memweir-u64" => with_memweir(numbers, size)?,
        "sort_unstable" => in_a_vec(visits)?,
        "sort_unstable-u64" => in_a_vec(numbers)?,
        "extsort" => {
            check(
                extsort::ExternalSorter::new()
                    .with_segment_size(size)
                    .with_parallel_sort()
                    .sort(visits)?,
                count,
            )?;
        }
        "ext-sort" => {
            let sorter: ext_sort::ExternalSorter<Visit, io::Error> =
                ext_sort::ExternalSorterBuilder::new()
                    .with_buffer(ext_sort::LimitedBufferBuilder::new(size, true))
                    .build()?;
            check(sorter.sort(visits.map(Ok))?, count)?;
        }
        _ => return Err("no such sorter".into()),
    }
    println!("{} {}", start.elapsed().as_secs_f64(), memweir_bench::os::peak_resident_bytes()?);
    Ok(())
}
