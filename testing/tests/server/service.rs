//! A web service on loopback, with a task for each request.

use std::hint::black_box;
use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use axum::body::{Body, to_bytes};
use axum::routing::{get, post};
use axum::{Extension, Router};
use memweir::history::TaskOutcome;
use memweir::tower::TaskLayer;
use memweir::{Runtime, Task};
use tokio::task::yield_now;

use crate::support::*;

const LIMIT_MIB: usize = 96;
const CLIENTS: usize = 8;

async fn grow(blocks: usize) -> &'static str {
    let mut kept = Vec::new();
    for _ in 0..blocks {
        kept.push(black_box(vec![1u8; 256 << 10]));
        yield_now().await;
    }
    "ok"
}

/// Takes more than the process may have, and frees it, all in one poll.
async fn spike(blocks: usize) -> &'static str {
    black_box(vec![vec![1u8; (LIMIT_MIB + 32) * MIB / blocks]; blocks]);
    "ok"
}

/// Parses a gigabyte of one JSON string on another thread.
async fn parse(Extension(task): Extension<Task>) -> &'static str {
    let text = BufReader::new(task.checked(b"\"".chain(std::io::repeat(b'a').take(1 << 30))));
    _ = memweir::tokio::spawn_blocking(|| serde_json::from_reader::<_, String>(text)).await;
    "ok"
}

/// The service runs until the result is dropped.
fn serve(layer: TaskLayer) -> (tokio::runtime::Runtime, SocketAddr) {
    let upload = async |body: Body| to_bytes(body, usize::MAX).await.is_ok().to_string();
    let spawn = async || memweir::tokio::spawn(grow(4096)).await.is_ok().to_string();
    let app = Router::new()
        .route("/small", get(|| grow(4)))
        .route("/grow", get(|| grow(4096)))
        .route("/spike", get(|| spike(512)))
        .route("/block", get(|| spike(1)))
        .route("/spawn", get(spawn))
        .route("/parse", get(parse))
        .route("/upload", post(upload))
        .route("/hang", get(std::future::pending::<()>))
        .layer(layer);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let executor = builder.worker_threads(4).enable_all().build().unwrap();
    let listener = executor.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    executor.spawn(axum::serve(listener, app).into_future());
    (executor, address)
}

fn send(address: SocketAddr, method_and_path: &str, body_bytes: usize) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    let head = format!("{method_and_path} HTTP/1.1\r\ncontent-length: {body_bytes}\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

fn status(address: SocketAddr, method_and_path: &str, body_bytes: usize) -> u16 {
    let (stream, mut line) = (send(address, method_and_path, body_bytes), [0; 12]);
    // The server closes the connection once it has refused an upload.
    _ = std::io::copy(&mut std::io::repeat(1).take(body_bytes as u64), &mut &stream);
    (&stream).read_exact(&mut line).unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

fn ended_as(runtime: &Runtime, outcome: TaskOutcome) -> u64 {
    let ended = runtime.history().counts.ended;
    ended.iter().filter(|count| count.outcome == outcome).map(|count| count.tasks).sum()
}

/// Sends each runaway in its turn, among clients that send small requests all the while.
fn only_the_runaways_fail(runtime: &Runtime, layer: TaskLayer, runaways: &[(&str, usize)]) {
    let (_executor, address) = serve(layer);
    let (is_over, served, refused) =
        (AtomicBool::new(false), AtomicUsize::new(0), AtomicUsize::new(0));
    let client = || {
        while !is_over.load(SeqCst) {
            refused.fetch_add((status(address, "GET /small", 0) != 200).into(), SeqCst);
            served.fetch_add(1, SeqCst);
        }
    };
    let serve_more = || {
        let goal = served.load(SeqCst) + 4 * CLIENTS;
        while served.load(SeqCst) < goal {
            thread::yield_now();
        }
    };
    let statuses = thread::scope(|scope| {
        (0..CLIENTS).for_each(|_| _ = scope.spawn(client));
        let statuses = scope.spawn(|| {
            let statuses = runaways.iter().map(|&(request, body_bytes)| {
                serve_more();
                status(address, request, body_bytes)
            });
            (statuses.collect::<Vec<_>>(), serve_more()).0
        });
        let statuses = statuses.join();
        is_over.store(true, SeqCst);
        statuses.unwrap()
    });
    assert_eq!(statuses, vec![503; runaways.len()]);
    assert_eq!(refused.into_inner(), 0, "{:#?}", runtime.history().actions);
    assert_eq!(ended_as(runtime, TaskOutcome::OutOfMemory), runaways.len() as u64);
    eprintln!("{} served; the peak was {} MiB", served.into_inner(), status_bytes("VmHWM") / MIB);
}

#[test]
fn runaway_requests_fail_alone_at_their_own_limit() {
    alone(|| {
        let runtime = runtime(LIMIT_MIB);
        let runaways =
            [("GET /grow", 0), ("GET /spawn", 0), ("GET /parse", 0), ("POST /upload", 1 << 30)];
        only_the_runaways_fail(&runtime, TaskLayer::new(&runtime).limit(8 * MIB), &runaways);
        assert_stayed_under(LIMIT_MIB);
    });
}

#[test]
fn runaway_requests_with_no_limit_fail_alone_at_that_of_the_process() {
    alone(|| {
        let runtime = runtime(LIMIT_MIB);
        let runaways = [("GET /grow", 0), ("GET /spawn", 0), ("POST /upload", 1 << 30)];
        only_the_runaways_fail(&runtime, TaskLayer::new(&runtime), &runaways);
        assert_stayed_under(LIMIT_MIB);
    });
}

#[test]
fn a_request_that_fills_the_process_within_one_poll_fails_alone() {
    alone(|| {
        let runtime = runtime(LIMIT_MIB);
        let layer = TaskLayer::new(&runtime).limit(8 * MIB);
        only_the_runaways_fail(&runtime, layer, &[("GET /spike", 0), ("GET /block", 0)]);
    });
}

#[test]
fn a_connection_that_closes_ends_its_task() {
    let runtime = Runtime::builder().budget(64 * MIB).spill(false).build().unwrap();
    let (_executor, address) = serve(TaskLayer::new(&runtime));
    let connection = send(address, "GET /hang", 0);
    while runtime.active_tasks().is_empty() {
        thread::yield_now();
    }
    drop(connection);
    while !runtime.active_tasks().is_empty() {
        thread::yield_now();
    }
    assert_eq!(ended_as(&runtime, TaskOutcome::Cancelled), 1);
}
