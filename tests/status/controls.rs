//! Freeze, sorting, filters and search, while the process runs and after it has ended.

use memweir::history::TaskOutcome;
use serde_json::json;

use crate::scene::{LABELS, Scene, row};
use crate::support::M;

const USED: &str = ".task [data-field=used_bytes]";
const ENDED: &str = "#ended [data-field=label]";

#[test]
#[ignore = "needs Chromium"]
fn a_frozen_page_keeps_its_figures_whatever_is_done_with_it() {
    let Scene { browser, tasks, runtime, server: _server, .. } = Scene::open();
    browser.click("#freeze");
    let header = || browser.evaluate("document.getElementById('connection').textContent");
    let frozen_at = header();
    tasks[1].consume(7 * M);
    let _late = runtime.query("scan #3").start().unwrap();
    browser.await_poll();

    browser.drag_over(&format!("{} [data-field=peak_bytes]", row(&tasks[1])));
    assert_eq!(browser.evaluate("getSelection().toString().trim()"), "2.0 MiB");
    assert_eq!(browser.count(".details"), 0);
    browser.click(&format!("{} button", row(&tasks[1])));
    assert_eq!(browser.count(".details"), 1);
    browser.click("[data-sort=label]");
    browser.expect(LABELS, &["scan #2", "scan #11", "scan #100"]);
    browser.click("[data-state=cancelled]");
    browser.expect(LABELS, &["scan #2"]);
    browser.click("[data-state='']");
    browser.type_into("#find", "#1");
    browser.await_poll();
    browser.expect(USED, &["2.0 MiB", "3.0 MiB"]);
    assert_eq!(header(), frozen_at);

    browser.click("#freeze");
    browser.expect(USED, &["9.0 MiB", "3.0 MiB"]);
    assert_eq!(browser.errors(), json!([]));
}

#[test]
#[ignore = "needs Chromium"]
fn focus_and_open_sections_follow_their_task() {
    let Scene { browser, tasks, server: _server, .. } = Scene::open();
    let _stages = tasks.each_ref().map(|task| task.stage("scan"));
    browser.click(&format!("{} button", row(&tasks[0])));
    browser.expect(".details summary", &["All trackers"]);
    browser.click(".details summary");
    browser.click(&format!("{} button", row(&tasks[1])));

    for (grown, mib, order) in
        [(1, 2, ["scan #11", "scan #100", "scan #2"]), (0, 2, ["scan #100", "scan #11", "scan #2"])]
    {
        tasks[grown].consume(mib * M);
        browser.expect(LABELS, &order);
        assert_eq!(browser.evaluate("document.activeElement.textContent"), "scan #11");
        let title = format!("Task {}: scan #100", tasks[0].id());
        browser.expect(".details:has(details[open]) p", &[&title]);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_controls_work_and_the_notice_stays_after_the_process_has_ended() {
    let Scene { browser, tasks, server, runtime, .. } = Scene::open();
    // What a frozen page hears is not lost with the process.
    browser.click("#freeze");
    runtime.query("last").start().unwrap().cancel_as(TaskOutcome::Failed, "the disk is full");
    browser.await_poll();
    drop(server);
    browser.expect(".lost h1", &["memweir"]);
    browser.expect(ENDED, &["lookup", "greedy join"]);
    for _ in 0..3 {
        browser.click("#freeze");
        let notice = browser.evaluate("document.getElementById('connection').textContent");
        assert!(notice.as_str().unwrap().starts_with("No answer from the process."), "{notice}");
    }
    browser.expect(ENDED, &["last", "lookup", "greedy join"]);

    browser.click("[data-state=cancelled]");
    browser.expect(LABELS, &["scan #2"]);
    browser.click("[data-state='']");
    browser.type_into("#find", "#11");
    browser.expect(LABELS, &["scan #11"]);
    browser.click(&row(&tasks[1]));
    assert_eq!(browser.count(".details"), 1);
}

#[test]
#[ignore = "needs Chromium"]
fn search_finds_ended_tasks_and_agrees_with_its_box_after_back() {
    let Scene { browser, server, reason, tasks: _tasks, .. } = Scene::open();
    browser.type_into("#find", "JOIN ");
    browser.expect(LABELS, &[]);
    browser.expect(ENDED, &["greedy join"]);
    browser.expect("#ended .note", &[&reason]);
    browser.expect("#tasks p", &["No running task matches. The search finds 1 ended task, below."]);

    // This keeps the page out of the back-forward cache, so that Back loads it again.
    browser.evaluate("void addEventListener('unload', () => {})");
    browser.visit(&format!("{}/snapshot.json", server.url));
    browser.back();
    browser.expect("[data-tile=Tasks] b", &["3"]);
    let is_empty = browser.evaluate("document.getElementById('find').value") == "";
    assert_eq!(browser.count(".task"), if is_empty { 3 } else { 0 });
}

#[test]
#[ignore = "needs Chromium"]
fn a_frozen_page_says_when_it_holds_only_some_of_the_tasks() {
    let Scene { browser, runtime, tasks: _tasks, server: _server, .. } = Scene::open();
    let _more: Vec<_> = (0..60).map(|_| runtime.query("idle").start().unwrap()).collect();
    browser.expect("#tasks p", &["50 of 63 are listed. Show more"]);
    browser.click("#freeze");
    browser.click("[data-sort=id]");
    browser.expect("#tasks p", &["This covers only the 50 of 63 tasks that the page had loaded."]);
    browser.click("#freeze");
    browser.click("#more");
    browser.expect("#tasks p", &[]);
    assert_eq!(browser.count(".task"), 63);
}
