//! `--status`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Stdio};
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use serde_json::Value;

use crate::support::Sandbox;

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_bare_port_serves_the_running_query_on_loopback() {
    let sandbox = Sandbox::new();
    // A hundred thousand rows of one key, joined with themselves, do not end on their own.
    let keys = Arc::new(Int64Array::from(vec![1; 100_000]));
    sandbox.write("ones", &RecordBatch::try_from_iter([("key", keys as _)]).unwrap());
    let mut command = sandbox.command("join ones ones --on key --force-spill --status 0");
    let mut weir = KilledOnDrop(command.stderr(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(weir.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let url = line.strip_prefix("status page: ").expect(&line);
    assert!(url.starts_with("http://127.0.0.1:"), "{url}");

    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let get = |path| {
        client.get(format!("{url}{path}")).call().unwrap().body_mut().read_to_string().unwrap()
    };
    while !get("snapshot.json").contains(r#""spilled":true"#) {
        assert_eq!(weir.0.try_wait().unwrap(), None);
    }
    assert!(get("").contains("<title>memweir</title>"));
    assert!(get("metrics").contains("\nmemweir_resident_bytes "));
}

#[test]
fn the_failure_that_ends_a_run_reaches_an_open_page() {
    let sandbox = Sandbox::new();
    let keys = Arc::new(Int64Array::from(vec![1; 100_000]));
    sandbox.write("ones", &RecordBatch::try_from_iter([("key", keys as _)]).unwrap());
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    for (line, label, cause) in [
        ("join ones ones --on key --force-spill --spill-quota 1KiB", "join", "quota"),
        ("sort missing --by key", "weir", "missing"),
    ] {
        let mut command = sandbox.command(&format!("{line} --status 0"));
        let mut weir = KilledOnDrop(command.stderr(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(weir.0.stderr.take().unwrap()).lines().map(Result::unwrap);
        let url = lines.next().unwrap().replace("status page: ", "") + "snapshot.json";
        assert!(lines.next().unwrap().contains(cause));

        let ended = loop {
            let mut response =
                client.get(&url).call().expect("weir ended before its page knew why");
            let snapshot: Value = serde_json::from_reader(response.body_mut().as_reader()).unwrap();
            if let Some(ended) = snapshot["history"]["ended_tasks"].get(0) {
                break ended.clone();
            }
        };
        assert_eq!([&ended["label"], &ended["outcome"]], [label, "failed"]);
        assert!(ended["reason"].as_str().unwrap().contains(cause), "{ended}");
        if label == "weir" {
            assert_eq!(weir.0.wait().unwrap().code(), Some(1));
        }
    }
}

#[test]
fn a_bad_or_taken_address_is_reported_before_any_work() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("sort missing --by id --status 99999");
    assert!(run.status == Some(2) && run.stderr.contains("a port like 9090"), "{run:?}");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let message = sandbox.fail(&format!("sort missing --by id --status {address}"));
    assert!(message.contains(&format!("cannot listen on {address}")), "{message}");
}
