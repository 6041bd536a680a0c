//! The containers that operators are built from. Each says what it needs before it grows.

use memweir::containers::{BytesMap, IntMultiMap, StringColumn};
use memweir::{Arena, Bytes, PodArray, Runtime, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().build()?;
    let query = runtime.query("orders by city").limit(32 << 20).start()?;
    let _entered = query.enter();

    // Reserve, then allocate: what a reservation covers is never refused.
    let mut customers = PodArray::<u64>::new();
    let room = query.try_reserve(customers.bytes_to_add(100_000))?;
    customers.try_extend((0..100_000u32).map(|order| u64::from(order % 1000)))?;
    drop(room);

    let mut cities = StringColumn::new();
    for customer in &customers[..] {
        cities.try_push(["Lima", "Oslo", "Pune"][*customer as usize % 3].as_bytes())?;
    }

    // Batched calls prefetch, so their cache misses overlap.
    let mut orders_by_city = BytesMap::<u64>::new();
    orders_by_city.try_upsert_batch(cities.len(), |row| &cities[row], |_, count| *count += 1)?;
    let mut orders_by_customer = IntMultiMap::new();
    orders_by_customer.try_push_batch(&customers)?;
    assert_eq!(orders_by_customer.get(7).count(), 100);

    let arena = Arena::new();
    let note = arena.try_alloc_str("freed all at once, with the arena")?;
    println!("Oslo has {:?} orders; this note is {note}", orders_by_city.get(b"Oslo"));
    println!("the query uses {}", Bytes(query.used_bytes()));

    // Past the limit a container returns an error, and stays as it was.
    let refusal = customers.try_reserve(10_000_000).err().ok_or("80 MB cannot fit in 32 MiB")?;
    assert_eq!(customers.len(), 100_000);
    println!("{refusal}");
    Ok(())
}
