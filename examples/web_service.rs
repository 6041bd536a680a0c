//! An axum service with a task for each request. One that needs too much gets a 503, and fails alone.

use std::time::Duration;

use axum::{Router, extract::Path, routing::get};
use memweir::{Runtime, TrackingAllocator, tower::TaskLayer};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

async fn report(Path(pages): Path<usize>) -> String {
    let mut loaded = Vec::new();
    for _ in 0..pages {
        loaded.push(memweir::tokio::spawn_blocking(|| vec![1u8; 1 << 20]).await);
    }
    format!("{} pages\n", loaded.len())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::builder().memory_limit(256 << 20).build()?;
    let tasks = TaskLayer::new(&runtime).limit(16 << 20).timeout(Duration::from_secs(10));
    let app = Router::new().route("/report/{pages}", get(report)).layer(tasks);

    let executor = tokio::runtime::Runtime::new()?;
    let listener = executor.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    executor.spawn(axum::serve(listener, app).into_future());

    let client = ureq::config::Config::builder().http_status_as_error(false).proxy(None).build();
    for (pages, status) in [(4, 200), (300, 503), (4, 200)] {
        let response = client.new_agent().get(format!("http://{address}/report/{pages}")).call()?;
        assert_eq!(response.status(), status);
        print!("{status}: {}", response.into_body().read_to_string()?);
    }
    Ok(())
}
