//! A host's server, and a query that really spills and then waits to be looked at.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use futures::channel::oneshot;
use memweir::spill::{
    AsyncOperator, Merger, OperatorContext, Port, Record, Sorter, SpillLayout, Spillable,
};
use memweir::{Driver, Error, Runtime, Task};
use serde_json::Value;

pub const M: usize = 1 << 20;
pub const ROWS: u64 = 100_000;

pub const HOSTILE: &str =
    "</script><img src=x onerror=\"document.title='owned'\">\\\n\x1b[2J\u{202e}";

/// Ignores any proxy in the environment, and gives error responses as they are.
pub fn client() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
}

/// Serves the router at `/` and under two prefixes, until it is dropped.
pub struct Server {
    pub url: String,
    _executor: tokio::runtime::Runtime,
}

impl Server {
    pub fn start(runtime: &Runtime) -> Self {
        let status = || memweir::status::router(runtime);
        let app = status().nest_service("/admin/memory", status()).nest("/nested", status());
        let executor = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = executor.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        executor.spawn(axum::serve(listener, app).into_future());
        Self { url, _executor: executor }
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut response = client().get(format!("{}{path}", self.url)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn snapshot(&self, query: &str) -> Value {
        let (status, body) = self.get(&format!("/snapshot.json?{query}"));
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }
}

/// Sorts 10 MiB in a task that may hold less, and stops between writing its runs and merging them.
pub struct SpilledSort {
    resume: oneshot::Sender<()>,
    driver: JoinHandle<Result<(), Error>>,
}

impl SpilledSort {
    pub fn start(task: &Task) -> Self {
        let (spilled, has_spilled) = mpsc::channel();
        let (resume, resumed) = oneshot::channel();
        let numbers = async |mut port: Port<Vec<u64>>| {
            for first in (0..ROWS).step_by(1000) {
                port.send((first..first + 1000).map(|row| row * 7919 % ROWS).collect()).await;
            }
            Ok(())
        };
        let mut driver = Driver::new(task, Vec::len);
        driver.add(&task.stage("numbers"), |context| AsyncOperator::new(&context, numbers));
        driver.add(&task.stage(HOSTILE), |context| sort(context, spilled, resumed));
        let driver = thread::spawn(|| futures::executor::block_on(driver));
        has_spilled.recv().expect("the sort failed");
        Self { resume, driver }
    }

    pub fn finish(self) {
        self.resume.send(()).unwrap();
        self.driver.join().unwrap().unwrap();
    }
}

/// A value that does not compress, so that a slow disk gets as many bytes as a fast one.
fn noise(seed: u64) -> [u8; 100] {
    let mut state = seed;
    [(); 100].map(|()| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 56) as u8
    })
}

fn sort(
    context: OperatorContext,
    spilled: mpsc::Sender<()>,
    resumed: oneshot::Receiver<()>,
) -> AsyncOperator<Vec<u64>> {
    let layout = SpillLayout::new(64 << 10, 1);
    let sorter = Arc::new(Sorter::new(&context, layout, 64 * M));
    let spillable = Arc::clone(&sorter);
    let operator = AsyncOperator::new(&context.clone(), async move |mut port: Port<Vec<u64>>| {
        while let Some(batch) = port.recv().await {
            let keys: Vec<_> = batch.iter().map(|number| number.to_be_bytes()).collect();
            let values: Vec<_> = batch.iter().map(|&number| noise(number)).collect();
            sorter.push(keys.len(), |row| Record { key: &keys[row], value: &values[row] }).await?;
        }
        sorter.spill(&context, usize::MAX).await?;
        context.drain(0).await?;
        spilled.send(()).unwrap();
        resumed.await.unwrap();

        let merger = Merger::new(&context, layout);
        merger.add(sorter.finish().await?);
        while let Some(block) = merger.next_block().await? {
            port.send(vec![0; block.records().count()]).await;
        }
        Ok(())
    });
    operator
        .with_minimum(Sorter::minimum_bytes(layout) + (128 << 10))
        .with_workspace(Merger::workspace_bytes(layout))
        .with_spillable(spillable)
}
