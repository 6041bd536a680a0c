//! A runtime with a past, open in a browser: groups, a GC, a failed query and three running ones.

use memweir::{GroupSettings, Runtime, Task};

use crate::browser::Browser;
use crate::support::{M, Server};

pub const GROUPS: [&str; 2] = ["analytics-dashboards-europe", "analytics-dashboards-pacific"];
pub const LABELS: &str = ".task [data-field=label]";

pub struct Scene {
    pub browser: Browser,
    pub server: Server,
    pub runtime: Runtime,
    /// `scan #100`, `scan #11` and `scan #2`, with 3, 2 and 1 MiB. The last is cancelled.
    pub tasks: [Task; 3],
    /// Why `greedy join` failed.
    pub reason: String,
}

impl Scene {
    pub fn open() -> Self {
        let [europe, pacific] = GROUPS;
        let builder = Runtime::builder().group(europe, GroupSettings::default());
        let runtime = builder.group(pacific, GroupSettings::default()).build().unwrap();
        let limit_bytes = runtime.limit_bytes();
        runtime.set_limit(M).unwrap();
        runtime.collect();
        runtime.set_limit(limit_bytes).unwrap();
        runtime.collect();

        let query = |label, group| runtime.query(label).group(runtime.group(group).unwrap());
        let victim = query("greedy join", pacific).limit(M).start().unwrap();
        victim.consume(2 * M);
        let reason = victim.checkpoint().unwrap_err().to_string();
        drop(victim);
        drop(query("lookup", europe).start().unwrap());
        let tasks = [("scan #100", 3), ("scan #11", 2), ("scan #2", 1)].map(|(label, mib)| {
            let task = query(label, europe).start().unwrap();
            task.consume(mib * M);
            task
        });
        tasks[2].cancel("enough");

        let server = Server::start(&runtime);
        let browser = Browser::open(&server.url);
        browser.expect(LABELS, &["scan #100", "scan #11", "scan #2"]);
        Self { browser, server, runtime, tasks, reason }
    }
}

pub fn row(task: &Task) -> String {
    format!("[data-task='{}']", task.id())
}
