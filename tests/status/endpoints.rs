//! The JSON and the metrics, as a script or a scraper reads them.

use memweir::spill::IoChoice;
use memweir::{GroupSettings, Runtime, RuntimeBuilder, TaskKind};
use serde_json::{Value, json};

use crate::support::{HOSTILE, M, ROWS, Server, SpilledSort, client};

fn labels(snapshot: &Value) -> Vec<&str> {
    snapshot["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|task| task["label"].as_str().unwrap())
        .collect()
}

/// With the page cache, a busy machine's stalls would add a second file for the blocks that bypass it.
fn with_one_spill_file() -> RuntimeBuilder {
    Runtime::builder().budget(4 * M).spill_io(IoChoice::Direct)
}

#[test]
fn the_json_follows_a_spilling_query_from_its_operators_to_the_history() {
    let runtime = with_one_spill_file().build().unwrap();
    let (server, query) = (Server::start(&runtime), runtime.query(HOSTILE).start().unwrap());
    let sort = SpilledSort::start(&query);
    let written_bytes = query.profile().spill_written_bytes;
    assert!(written_bytes > 10_000_000);
    assert_eq!(runtime.active_tasks()[0].spill_written_bytes, written_bytes);

    let snapshot = server.snapshot("");
    assert_eq!(labels(&snapshot), [HOSTILE]);
    assert_eq!(snapshot["spill_store"]["used_bytes"], written_bytes);
    assert_eq!(snapshot["spill_store"]["encrypted"], true);
    let operator = &snapshot["operators"][query.id().to_string()][1];
    assert_eq!((&operator["spilled"], &operator["written_rows"]), (&json!(true), &json!(ROWS)));
    let spill = &operator["spill"];
    assert_eq!(
        [&spill["disk_bytes"], &spill["files"], &spill["total_files"]],
        [written_bytes, 1, 1]
    );

    sort.finish();
    let profile = query.profile();
    let spill = profile.operators[1].spill;
    assert_eq!((spill.disk_bytes, spill.files), (0, 0));
    drop(query);
    let snapshot = server.snapshot("");
    let [ended] = &snapshot["history"]["ended_tasks"].as_array().unwrap()[..] else {
        panic!("{snapshot}")
    };
    assert_eq!([&ended["label"], &ended["outcome"]], [HOSTILE, "finished"]);
    assert_eq!(ended["peak_bytes"], profile.peak_bytes);
    assert_eq!(ended["spill_read_bytes"], profile.spill_read_bytes);
    assert_eq!((labels(&snapshot).len(), &snapshot["used_bytes"]), (0, &json!(0)));
}

#[test]
fn spill_figures_cover_stores_in_other_directories() {
    let runtime = with_one_spill_file().spill_to_ram(true).build().unwrap();
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [busy, _idle] =
        folders.each_ref().map(|folder| runtime.spill_store_in(&[folder.path().into()]).unwrap());
    let query = runtime.query("q").spill_store(busy.clone()).start().unwrap();
    let (server, sort) = (Server::start(&runtime), SpilledSort::start(&query));

    let (store, written_bytes) =
        (&server.snapshot("")["spill_store"], query.profile().spill_written_bytes);
    assert_eq!([&store["used_bytes"], &store["open_files"]], [written_bytes, 1]);
    let listed = runtime.spill_store().unwrap().directories().chain(busy.directories());
    assert_eq!(store["directories"], json!(listed.collect::<Vec<_>>()));
    assert!(server.get("/metrics").1.contains(&format!("spill_disk_bytes {written_bytes}\n")));
    sort.finish();
}

#[test]
fn a_request_picks_its_tasks_and_totals_cover_them_all() {
    let runtime = Runtime::builder()
        .budget(64 * M)
        .group("Nightly", GroupSettings::default())
        .build()
        .unwrap();
    let nightly = runtime.group("Nightly").unwrap();
    let tasks = [runtime.query("b"), runtime.query("c").group(nightly), runtime.query("a")];
    let tasks = tasks.map(|task| task.start().unwrap());
    tasks.iter().zip([2, 3, 1]).for_each(|(task, mib)| task.consume(mib * M));
    tasks[0].cancel("enough");

    let server = Server::start(&runtime);
    let with_smallest_open =
        format!("sort=used_bytes&descending=true&limit=1&open={}", tasks[2].id());
    for (query, expected, matching) in [
        ("", &["b", "c", "a"][..], 3),
        ("sort=label", &["a", "b", "c"], 3),
        ("sort=used_bytes&descending=true&limit=2&open=", &["c", "b"], 3),
        (&with_smallest_open, &["c", "a"], 3),
        (&format!("limit=1&keep={}", tasks[2].id()), &["b", "a"], 3),
        ("find=+night+", &["c"], 1),
        ("limit=0", &[], 3),
        ("state=cancelled", &["b"], 1),
        ("find=nIGHT", &["c"], 1),
    ] {
        let snapshot = server.snapshot(query);
        assert_eq!(labels(&snapshot), expected, "{query}");
        assert_eq!(
            [&snapshot["matching_tasks"], &snapshot["totals"][0]["used_bytes"]],
            [matching, 6 * M]
        );
    }
    let _numbered = ["#100", "#11"].map(|label| runtime.query(label).start().unwrap());
    assert_eq!(labels(&server.snapshot("sort=label&limit=1")), ["#11"]);
    for (query, named) in [("sort=size", "sort"), ("limit=-1", "limit"), ("open=1,x", "open")] {
        let (status, message) = server.get(&format!("/snapshot.json?{query}"));
        assert!(status == 400 && message.contains(named), "{status} {message}");
    }
}

#[test]
fn resident_memory_is_explained_and_freed_pages_are_told_from_other_ones() {
    let runtime = Runtime::builder().build().unwrap();
    let query = runtime.query("q").start().unwrap();
    let _rows = query.in_scope(|| vec![1u8; 16 * M]);
    let process = &Server::start(&runtime).snapshot("")["process"];
    let parts = process["resident_parts"].as_object().unwrap();
    assert_eq!(process["resident_bytes"], parts.values().filter_map(Value::as_u64).sum::<u64>());
    assert_eq!(parts["task_bytes"], 16 * M);

    // The collector may return the pages at any moment, so this tries until it sees them.
    let is_shown = (0..20).any(|_| {
        drop(vec![vec![1u8; 20_000]; 1000]);
        runtime.snapshot().process.unwrap().resident_parts.unused_page_bytes > 4 * M
    });
    assert_eq!(is_shown, cfg!(feature = "jemalloc"));
}

#[test]
fn metrics_have_no_series_for_a_task_and_keep_a_hostile_name_on_its_line() {
    let runtime =
        Runtime::builder().budget(64 * M).group(HOSTILE, GroupSettings::default()).build().unwrap();
    let server = Server::start(&runtime);
    let idle_lines = server.get("/metrics").1.lines().count();

    let start =
        |_| runtime.task(TaskKind::Load, "secret").group(runtime.group(HOSTILE).unwrap()).start();
    let mut loads: Vec<_> = (0..100).map(start).map(Result::unwrap).collect();
    loads[0].consume(3 * M);
    loads[0].spill_counter().add(0, 70);
    loads.pop().unwrap().cancel("enough");

    let (_, text) = server.get("/admin/memory/metrics");
    assert_eq!((text.lines().count(), text.lines().last()), (idle_lines, Some("# EOF")));
    assert!(!text.contains("secret") && !text.contains(['\x1b', '\u{202e}']));
    for expected in [
        "memweir_limit_bytes 67108864",
        "memweir_spill_read_bytes_total 70",
        r#"memweir_kind_used_bytes{kind="load"} 3145728"#,
        r#"memweir_tasks{kind="load",state="running"} 99"#,
        r#"memweir_ended_tasks_total{kind="load",outcome="cancelled"} 1"#,
        r#"memweir_group_running_slots{group="</script><img src=x onerror=\"document.title='owned'\">\\\\\\n\\u{1b}[2J\\u{202e}"} 99"#,
    ] {
        assert!(text.lines().any(|line| line == expected), "{expected} is not in:\n{text}");
    }
}

#[test]
fn it_is_read_only_and_answers_under_a_prefix() {
    let server = Server::start(&Runtime::builder().budget(M).spill(false).build().unwrap());
    for path in
        ["/", "/admin/memory", "/admin/memory/", "/nested", "/nested/snapshot.json", "/metrics"]
    {
        assert_eq!(server.get(path).0, 200, "{path}");
        assert_eq!(
            client().post(format!("{}{path}", server.url)).send_empty().unwrap().status(),
            405
        );
    }
}
