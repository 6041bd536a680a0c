//! A task's heap profile, on the page and as a file.

use std::hint::black_box;

use memweir::{ProfileMoment, Runtime};
use serde_json::{Value, json};

use crate::scene::{Scene, row};
use crate::support::{HOSTILE, M, Server, client};

// Blocks of these sizes are always sampled.
#[inline(never)]
fn build_table() -> Vec<u8> {
    black_box(vec![1; 32 * M])
}

#[inline(never)]
fn keep_result() -> Vec<u8> {
    black_box(vec![1; 16 * M])
}

#[test]
fn a_profile_is_served_as_json_and_as_a_pprof_file() {
    let runtime = Runtime::builder().budget(64 * M).spill(false).build().unwrap();
    let (server, query) = (Server::start(&runtime), runtime.query("q").start().unwrap());
    let path = |file| format!("/admin/memory/{file}?task={}", query.id());
    let report = || serde_json::from_str::<Value>(&server.get(&path("heap.json")).1).unwrap();
    assert_eq!(report(), json!({ "sampling": false, "frames": [], "sites": null }));
    assert_eq!(server.get(&path("heap.pb.gz")).0, 404);
    for (query, named) in [("", "task"), ("task=1&moment=later", "moment")] {
        let (status, message) = server.get(&format!("/heap.json?{query}"));
        assert!(status == 400 && message.contains(named), "{status} {message}");
    }

    runtime.set_heap_sampling(true);
    let _table = query.in_scope(build_table);
    let report = report();
    let frame = &report["frames"][report["sites"][0]["stack"][0].as_u64().unwrap() as usize];
    assert!(frame["function"].as_str().unwrap().ends_with("build_table"), "{frame}");
    assert!(frame["file"].as_str().unwrap().ends_with(file!()), "{frame}");

    let mut file = client().get(server.url.clone() + &path("heap.pb.gz")).call().unwrap();
    let name = format!("attachment; filename=\"task-{}-live.pb.gz\"", query.id());
    assert_eq!(file.headers()["content-disposition"], name);
    let profile = runtime.heap_profile(query.id(), ProfileMoment::Live).unwrap();
    assert_eq!(file.body_mut().read_to_vec().unwrap(), profile.to_pprof());
}

#[test]
#[ignore = "needs Chromium"]
fn a_flame_graph_shows_each_moment_of_a_task_and_its_leftovers() {
    let Scene { browser, runtime, tasks, server: _server, .. } = Scene::open();
    browser.click(&row(&tasks[0]));
    browser.click(".details [data-heap]");
    browser.expect("#heap code:first-child", &["runtime.set_heap_sampling(true)"]);
    browser.click(&row(&tasks[0]));

    runtime.set_heap_sampling(true);
    let query = runtime.query(HOSTILE).limit(40 * M).start().unwrap();
    let result = query.tracker(HOSTILE).in_scope(keep_result);
    drop(query.in_scope(build_table));
    let sizes = "#heap [data-field=bytes]";
    let functions = || {
        browser.evaluate("[...document.querySelectorAll('#flame .amber')].map((it) => it.textContent.split('::').pop())")
    };
    browser.expect("[data-tile=Tasks] b", &["4"]);
    browser.click(&row(&query));
    browser.click(".details [data-heap]");
    browser.expect(sizes, &["16.0 MiB"]);
    assert_eq!((functions(), browser.count("#flame .violet")), (json!(["keep_result"]), 1));

    browser.click("#freeze");
    browser.click("#heap [data-moment=peak]");
    browser.expect("#heap p", &["The page is frozen. Unfreeze it to load this profile."]);
    browser.click("#freeze");
    browser.expect(sizes, &["32.0 MiB", "16.0 MiB"]);
    browser.click("#flame .violet");
    assert_eq!(functions(), json!(["keep_result"]));
    browser.click("#zoomed button");
    assert_eq!(functions(), json!(["build_table", "keep_result"]));
    let boxes = browser.count("#flame button");
    browser.click("#heap p [data-frames]");
    assert!(browser.count("#flame button") > boxes);

    let (table, id) = (query.in_scope(build_table), query.id());
    query.checkpoint().unwrap_err();
    drop((table, query));
    browser.expect("#leftovers [data-field=id]", &[&id.to_string()]);
    browser.click("#leftovers [data-heap]");
    browser.expect(sizes, &["16.0 MiB"]);
    browser.click(&format!("#ended [data-heap='{id}']"));
    browser.expect("#heap .choices [aria-pressed=true]", &["At its failure"]);
    browser.expect(sizes, &["32.0 MiB", "16.0 MiB"]);
    let link = browser.evaluate("document.getElementById('pprof').href");
    assert_eq!(client().get(link.as_str().unwrap()).call().unwrap().status(), 200);
    drop(result);

    browser.set_width(375);
    browser.await_poll();
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 375"), true);
    assert_eq!((browser.count("img"), browser.errors()), (0, json!([])));
}
