//! The page, as a person sees it in a browser.

use std::time::Duration;

use futures::FutureExt;
use memweir::{Bytes, GroupSettings, Runtime, TaskKind};
use serde_json::json;

use crate::browser::Browser;
use crate::support::{HOSTILE, M, Server, SpilledSort};

const HOSTILE_IN_FULL: &str =
    r#"</script><img src=x onerror="document.title='owned'">\\n\u{1b}[2J\u{202e}"#;
const HOSTILE_ABRIDGED: &str = r"</script><img src=x o…1b}[2J\u{202e}";

fn size(bytes: u64) -> String {
    Bytes(bytes as usize).to_string()
}

#[test]
#[ignore = "needs Chromium"]
fn it_follows_a_spilling_query_with_a_hostile_label_to_its_end() {
    let runtime = Runtime::builder().group(HOSTILE, GroupSettings::default()).build().unwrap();
    let group = runtime.group(HOSTILE).unwrap();
    let query = runtime.query(HOSTILE).group(group).limit(4 * M).start().unwrap();
    let sort = SpilledSort::start(&query);
    let profile = query.profile();
    let written = size(profile.spill_written_bytes);
    assert!(profile.spill_written_bytes > 10_000_000 && profile.peak_bytes <= 4 * M, "{profile}");

    let server = Server::start(&runtime);
    let browser = Browser::open(&format!("{}/admin/memory", server.url));
    let row = format!("[data-task='{}']", query.id());
    let cell = |field| format!("{row} [data-field={field}]");
    browser.expect(&cell("label"), &[HOSTILE_ABRIDGED]);
    browser.expect(&cell("id"), &[&query.id().to_string()]);
    browser.expect(&cell("group"), &[HOSTILE_ABRIDGED]);
    browser.expect(&cell("limit_bytes"), &["4.0 MiB"]);
    browser.expect(&cell("peak_bytes"), &[&size(query.peak_bytes() as u64)]);
    browser.expect(&cell("spill_written_bytes"), &[&written]);
    browser.expect("[data-tile='Spill data on disk'] b", &[&written]);

    browser.click(&format!("{row} button"));
    browser.expect(".details p", &[&format!("Task {}: {HOSTILE_IN_FULL}", query.id())]);
    browser.expect(".operator [data-field=label]", &["numbers", HOSTILE_ABRIDGED]);
    browser.expect(".operator [data-field=input_rows]", &["–", "100,000"]);
    browser.expect(".operator [data-field=written_bytes]", &["–", &written]);

    // From here on, the page has to refresh by itself.
    sort.finish();
    let result = query.in_scope(|| vec![1u8; M]);
    let read = size(query.profile().spill_read_bytes);
    let id = query.id().to_string();
    drop(query);
    browser.expect(&row, &[]);
    browser.expect("#ended [data-field=id], #leftovers [data-field=id]", &[&id, &id]);
    browser.expect("#ended [data-field=label]", &[HOSTILE_ABRIDGED]);
    browser.expect("#ended [data-field=outcome]", &["Finished"]);
    browser.expect("#ended [data-field=spill_read_bytes]", &[&read]);
    browser.expect("#leftovers [data-field=used_bytes]", &[&size(result.len() as u64)]);
    assert!(browser.count("[data-lane=Spill] .mark") > 0);
    assert_eq!(browser.count("[data-lane=Cancel] .mark"), 0);

    let error = {
        let victim = runtime.query(HOSTILE).limit(M).start().unwrap();
        victim.consume(2 * M);
        victim.checkpoint().unwrap_err().to_string()
    };
    browser.expect(".alert .badge", &["Out of memory"]);
    browser.expect("#actions tr:has(.cancelled) .prose", &[&error]);
    assert_eq!(browser.count("[data-lane=Cancel] .mark"), 1);

    assert_eq!((browser.count("img"), browser.count("script")), (0, 1));
    assert_eq!(
        (browser.evaluate("document.title"), browser.errors()),
        (json!("memweir"), json!([]))
    );
    drop(server);
    browser.expect(".lost h1", &["memweir"]);
    browser.expect("#ended [data-field=outcome]", &["Out of memory", "Finished"]);
}

#[test]
#[ignore = "needs Chromium"]
fn any_one_of_ten_thousand_tasks_is_a_click_or_a_word_away() {
    let runtime =
        Runtime::builder().budget(100 * M).wait_timeout(Duration::from_secs(3600)).build().unwrap();
    let start = |number| {
        let task = runtime.task(TaskKind::Load, format!("load {number}")).start().unwrap();
        task.consume(number);
        task
    };
    let tasks: Vec<_> = (0..10_000).map(start).collect();
    let mut paused = Box::pin(tasks[7].reserve(90 * M));
    let mut queued = Box::pin(runtime.query("late").minimum(90 * M).start_async());
    assert!((&mut paused).now_or_never().is_none() && (&mut queued).now_or_never().is_none());

    let server = Server::start(&runtime);
    let browser = Browser::open(&format!("{}/admin/memory/", server.url));
    let (labels, first) = (".task [data-field=label]", ".task:first-child [data-field=label]");
    browser.expect("[data-tile=Tasks] b", &["10,001"]);
    browser.expect(first, &["load 9999"]);
    assert_eq!(browser.count(".task"), 50);
    browser.click("#more");
    browser.expect(".task:last-child [data-field=label]", &["load 9900"]);

    browser.click("[data-sort=used_bytes]");
    browser.expect(first, &["load 0"]);
    browser.click("[data-state=paused]");
    browser.expect(labels, &["load 7"]);
    browser.click("[data-state=queued]");
    browser.expect(".task .badge", &["Queued"]);
    browser.click("[data-state='']");
    browser.type_into("#find", "AD 4242");
    browser.expect(labels, &["load 4242"]);
    browser.expect(".task [data-field=used_bytes]", &["4.1 KiB"]);
    assert_eq!(browser.errors(), json!([]));

    for path in ["/", "/nested"] {
        browser.visit(&format!("{}{path}", server.url));
        browser.expect(first, &["load 9999"]);
    }
}
