//! What an open status page costs a query: the same work, polled each second and not, in turn.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use memweir::spill::OperatorContext;
use memweir::{MemTracker, Runtime};

use crate::board::{Board, median, timed};

const IDLE_TASKS: usize = 10_000;

/// What the page asks for, with the first task opened.
const PAGE_REQUEST: &str = "snapshot.json?sort=used_bytes&descending=true&limit=50&open=1,2";

/// Enough for each run to last some seconds, and so to meet several polls.
const BATCHES_PER_THREAD: u64 = 250_000;

pub fn run(board: &mut Board) {
    if board.wants("status") {
        among_many_tasks(board);
        spilling_query(board);
    }
}

fn fetch(url: &str) -> Result<Vec<u8>, ureq::Error> {
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    client.get(url).call()?.body_mut().with_config().read_to_vec()
}

/// Runs `work`, and meanwhile polls the server at `url` as the page does, if there is one.
fn seconds_while_polling(url: Option<&str>, work: impl FnOnce()) -> f64 {
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        if let Some(url) = url {
            scope.spawn(move || {
                fetch(&format!("{url}{PAGE_REQUEST}")).expect("the server is up");
                while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                    // `weir` may end in the middle of a poll.
                    let _ = fetch(&format!("{url}{PAGE_REQUEST}"));
                }
            });
        }
        timed(work).as_secs_f64()
    })
}

/// Reserves for a batch and sorts it, again and again.
fn sort_batches(operator: &MemTracker) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut batch = [0u64; 1024];
    for _ in 0..BATCHES_PER_THREAD {
        let _room = operator.reserve_blocking(size_of_val(&batch)).expect("there is room");
        batch.fill_with(|| random.u64(..));
        black_box(&mut batch).sort_unstable();
    }
}

/// The query takes every core, so the server and the poller can only run at its cost.
fn among_many_tasks(board: &mut Board) {
    let runtime = Runtime::builder().manual_counting(true).build().expect("default settings work");
    let start = |number| {
        let task = runtime.query(format!("query {number}")).start().expect("nothing queues");
        ["scan", "join", "sort"]
            .iter()
            .for_each(|label| _ = OperatorContext::new(&task.stage(label)));
        task.consume(number);
        task
    };
    let tasks: Vec<_> = (0..=IDLE_TASKS).map(start).collect();
    let operator = tasks[0].tracker("operator");

    let server = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let server = server.expect("a thread can start");
    let listener =
        server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("a free port");
    let url = format!("http://{}/", listener.local_addr().expect("it is bound"));
    server.spawn(axum::serve(listener, memweir::status::router(&runtime)).into_future());

    let cores = thread::available_parallelism().map_or(1, usize::from);
    let query = || {
        thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(|| sort_batches(&operator))))
    };
    let work = "a query on every core among 10,000 tasks, polled each second";
    board.alternate(work, "not polled", |is_polled| {
        seconds_while_polling(is_polled.then_some(&url), query)
    });

    for (work, path) in [
        ("  one poll by the page", PAGE_REQUEST),
        ("  one scrape of /metrics", "metrics"),
        ("  all 10,000 in full from /snapshot.json", "snapshot.json"),
    ] {
        let once = |_| timed(|| drop(fetch(&format!("{url}{path}")).expect("the server is up")));
        board.note(work, median((0..11).map(once).map(|time| time.as_secs_f64()).collect()));
    }
}

fn spilling_query(board: &mut Board) {
    let weir = crate::programs::build_weir();
    let time = |is_polled: bool| {
        let mut command = Command::new(&weir);
        command.args(["tpch", "--query", "agg", "--memory-limit", "64MiB", "--status", "0"]);
        let mut child =
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().expect("it was built");
        let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).lines();
        let first = lines.next().and_then(Result::ok).expect("it prints its address");
        let url = first.strip_prefix("status page: ").expect("it prints its address");
        seconds_while_polling(is_polled.then_some(url), || {
            lines.for_each(drop);
            assert!(child.wait().is_ok_and(|status| status.success()));
        })
    };
    // The first run generates the data.
    time(false);
    board.alternate("`weir tpch --query agg` in 64 MiB, polled each second", "not polled", time);
}
