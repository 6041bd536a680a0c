//! Whether the page can be read: its figures, its widths and its colours.

use memweir::{Bytes, TaskKind};
use serde_json::json;

use crate::scene::{GROUPS, Scene};
use crate::support::M;

/// The badges whose contrast, as WCAG defines it, is under 4.5 on a card or on a row under the mouse.
const FAINT_BADGES: &str = "['running', 'queued', 'spilling', 'paused', 'cancelled', 'finished'].filter((name) => {
    const badge = document.querySelector('section').appendChild(document.createElement('span'));
    badge.className = `badge ${name}`;
    const style = getComputedStyle(badge);
    const luminance = (...layers) => {
        const canvas = new OffscreenCanvas(1, 1).getContext('2d');
        for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    return ['--card', '--inset'].some((ground) => {
        const ratio = luminance(style.color) / luminance(style.getPropertyValue(ground), style.backgroundColor);
        return Math.max(ratio, 1 / ratio) < 4.5;
    });
})";

#[test]
#[ignore = "needs Chromium"]
fn reasons_and_names_can_be_read_on_a_phone_and_badges_in_both_schemes() {
    let Scene { browser, server: _server, tasks: _tasks, .. } = Scene::open();
    browser.set_width(375);
    browser.await_poll();
    assert_eq!(browser.count("#actions .full_gc"), 1);
    let reasons = "#actions td.prose, #ended .note div";
    assert!(browser.count(reasons) >= 4);
    let is_cramped = "(box) => box.width < 250 || box.right > 375";
    let boxes = format!(
        "[...document.querySelectorAll('{reasons}')].map((it) => it.getBoundingClientRect())"
    );
    assert_eq!(browser.evaluate(&format!("{boxes}.filter({is_cramped})")), json!([]));
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 375"), true);

    browser.expect("#groups td:first-child", &GROUPS);
    let names =
        "[...document.querySelectorAll('#groups td:first-child, #groups td:first-child *')]";
    assert_eq!(
        browser.evaluate(&format!("{names}.some((it) => it.scrollWidth > it.clientWidth)")),
        false
    );

    for scheme in ["light", "dark"] {
        browser.set_color_scheme(scheme);
        assert_eq!(browser.evaluate(FAINT_BADGES), json!([]), "{scheme}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn task_counts_agree_and_the_resident_peak_outlasts_the_memory() {
    let Scene { browser, runtime, server, tasks: _tasks, .. } = Scene::open();
    let cache = runtime.task(TaskKind::Global, "cache").start().unwrap();
    browser.expect("[data-tile=Tasks] b", &["4"]);
    browser.expect("#kinds [data-field=tasks]", &["3", "–", "–", "1"]);
    assert_eq!(browser.count(".task"), 4);

    let peak_bytes = || runtime.snapshot().process.unwrap().peak_resident_bytes;
    let rows = cache.in_scope(|| vec![1u8; 128 * M]);
    let least_bytes = peak_bytes();
    drop(rows);
    browser.await_poll();
    let note = browser.evaluate("document.querySelector('[data-tile=Resident]').textContent");
    let shown = note.as_str().unwrap().split_once("; peak ").unwrap().1.to_owned();
    // Other tests share the process, and may raise its peak at any time.
    let mut sizes = (least_bytes..peak_bytes()).step_by(4096).chain([peak_bytes()]);
    assert!(
        least_bytes > 128 * M && sizes.any(|bytes| Bytes(bytes).to_string() == shown),
        "{note}"
    );
    assert!(server.get("/metrics").1.contains("\nmemweir_peak_resident_bytes "));
}
