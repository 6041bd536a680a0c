// Everything on the page but the chart and the tasks.

// How long a cancellation for memory stays at the top of the page.
const ALERT_SECONDS = 300;
// A failure this close to the last answer may be why the process ended.
const LAST_SECONDS = 10;

const RESIDENT_PARTS = [
  ["task_bytes", "blue", "Tasks", "With leftovers, and caches that are charged to a task"],
  ["allocator_cached_bytes", "teal", "Allocator's caches", "Free chunks and free small blocks, given back first"],
  ["unused_page_bytes", "green", "Heap's unused pages", "Freed, and not yet returned to the kernel"],
  ["unowned_bytes", "violet", "Outside any task", "Allocated by a thread that was in no task's scope"],
  ["code_bytes", "grey", "Code", "The program and its libraries"],
  ["other_bytes", "amber", "Other", "Stacks, fragmentation, and memory that bypasses the allocator"],
];

const heading = (text) => html("h2", {}, text);
const timeColumn = (report, field) => textColumn("When", (item) => clock(report, item[field]));

// A task that ran out of memory lately, else the failure that the process ended on.
function alarmingTask({ history }, view) {
  const ended = (outcome, seconds) =>
    history.ended_tasks.filter((task) => task.outcome === outcome && history.uptime - task.end_time < seconds);
  // The first to fail is the cause of the others.
  return ended("out_of_memory", ALERT_SECONDS)[0] ?? (view.problem && ended("failed", LAST_SECONDS).at(-1));
}

function showSummary(report, view) {
  const { process, spill_store: store } = report;
  const tile = (name, value, note, tone = "") =>
    html("div", { class: `tile ${tone}`, "data-tile": name }, html("span", { class: "faint" }, name), html("b", {}, value), note);
  const held = process ? process.resident_bytes : report.used_bytes;
  const tone = held > report.limit_bytes ? "red" : held > (process?.soft_limit_bytes ?? Infinity) ? "amber" : "";
  const waiting = NOTABLE_STATES.filter((state) => tasksIn(report, state) > 0)
    .map((state) => `${count(tasksIn(report, state))} ${state}`);
  const victim = alarmingTask(report, view);
  show("summary",
    tile(process ? "Resident" : "Budget", `${bytes(held)} of ${bytes(report.limit_bytes)}`,
      `${Math.round((100 * held) / report.limit_bytes)}% of the limit${tone === "amber" ? ", past the soft limit" : ""}` +
      (process ? `; peak ${bytes(process.peak_resident_bytes)}` : ""), tone),
    tile("Used by tasks", bytes(report.used_bytes),
      `and ${bytes(report.reserved_bytes)} reserved; peak ${bytes(report.peak_bytes)}`),
    tile("Tasks", count(activeTasks(report)), waiting.join(", ") || "none is waiting or spilling"),
    tile("Spill data on disk", store ? bytes(store.used_bytes) : "Spill is off", `${bytes(report.spill_written_bytes)} written so far`),
    victim && html("div", { class: "tile alert" }, badge(victim.outcome), ` ${clock(report, victim.end_time)}: `, victim.reason, " ", heapButton(victim, "failure")));
}

function showResident({ process, cached_bytes, revocable_bytes }) {
  const title = heading("What is resident");
  if (!process) return show("resident", title, faint("This runtime has a budget for its own tasks, and does not watch the process."));
  const parts = RESIDENT_PARTS.map(([field, tone, name, hint]) => ({ tone, name, hint, size: process.resident_parts[field] }));
  const columns = [
    textColumn("Part", (part) => html("span", { title: part.hint }, swatch(part.tone), part.name)),
    numberColumn("Size", (part) => bytes(part.size)),
    numberColumn("Share", (part) => `${Math.round((100 * part.size) / process.resident_bytes)}%`),
  ];
  show("resident", title,
    bar(process.resident_bytes, ...parts.map((part) => [part.tone, part.size])),
    table(columns, parts),
    faint(`Could be freed: ${bytes(cached_bytes)} from all caches, ${bytes(revocable_bytes)} by spilling. ` +
      `The chunk cache holds ${bytes(process.chunk_cache_bytes)}, and peaked at ${bytes(process.peak_chunk_cache_bytes)}.`));
}

function showKinds(report) {
  show("kinds", heading("By kind"), table([
    textColumn("Kind", (total) => words(total.kind)),
    fieldColumn("Tasks", "tasks", count),
    fieldColumn("Used", "used_bytes", bytes),
    fieldColumn("Peak", "peak_bytes", bytes, "Sampled, so a brief peak can be missed"),
  ], report.totals));
}

function showGroups({ groups }) {
  const slots = (group) => `${group.running_slots}${group.max_concurrency ? ` of ${group.max_concurrency}` : ""}`;
  show("groups", heading("Workload groups"), groups.length === 0 ? faint("None are set up.") : table([
    textColumn("Group", (group) => printable(group.name), { class: "prose" }),
    numberColumn("Used", (group) => [bytes(group.used_bytes), bar(group.limit_bytes, ["blue", group.used_bytes])]),
    fieldColumn("Peak", "peak_bytes", bytes),
    fieldColumn("Limit", "limit_bytes", bytes),
    numberColumn("Slots", slots),
    fieldColumn("Queued", "queued_tasks", count),
  ], groups, { key: (group) => group.name }));
}

function showSpill(report) {
  const store = report.spill_store;
  const fact = (name, value) => html("tr", {}, html("td", { class: "faint" }, name), html("td", { class: "prose" }, value));
  show("spill", heading("Spill storage"), !store ? faint("Spill is off.") : html("table", {},
    fact("On disk", `${bytes(store.used_bytes)} of ${bytes(store.quota_bytes)}, in ${counted(store.open_files, "file")}`),
    fact("So far", `${bytes(report.spill_written_bytes)} written, ${bytes(report.spill_read_bytes)} read`),
    fact("I/O mode", `${store.io_mode}, ${store.direct_io ? "direct" : "through the page cache"}`),
    fact("Encryption", store.encrypted ? "on" : "off"),
    fact("Where", store.directories.map(printable).join(", ") || "No usable directory yet")));
}

function showActions(report) {
  const { actions } = report.history;
  show("actions", heading("What the runtime did"), actions.length === 0 ? faint("Nothing so far: no task has had to wait, spill or stop.") : table([
    timeColumn(report, "time"),
    textColumn("Action", (action) => badge(action.kind)),
    textColumn("Task", (action) => orDash(label, action.label)),
    fieldColumn("Times", "count", count),
    textColumn("Why", (action) => action.reason, { class: "prose" }),
  ], actions, { key: (action) => `${action.kind} ${action.id} ${action.reason}` }));
}

function showEnded(report, view) {
  const columns = present([
    timeColumn(report, "end_time"),
    textColumn("Task", (task) => label(task.label), { key: "label" }),
    ID_COLUMN,
    textColumn("Outcome", (task) => badge(task.outcome), { key: "outcome" }),
    report.groups.length > 0 && textColumn("Group", (task) => orDash(label, task.group), { key: "group" }),
    fieldColumn("Peak", "peak_bytes", bytes),
    fieldColumn("Spilled", "spill_written_bytes", bytes),
    fieldColumn("Read back", "spill_read_bytes", bytes),
    fieldColumn("Waited", "paused_time", duration),
    fieldColumn("Took", "elapsed_time", duration),
    textColumn("", (task) => heapButton(task, task.reason ? "failure" : "peak")),
  ]);
  const row = (task) => [
    rowOf(columns, task, { "data-key": task.id }),
    task.reason && noteRow(columns, task.reason, { "data-key": `reason ${task.id}` }),
  ];
  const ended = listedEndedTasks(report, view);
  const none = report.history.ended_tasks.length === 0 ? "None yet." : "None matches the search.";
  show("ended", heading("Ended tasks"), ended.length === 0 ? faint(none) : table(columns, ended, { row }));
}

function showLeftovers({ leftovers, leftover_tasks, leftover_bytes }) {
  // The id 0 stands for all that are too small to list.
  const owners = leftovers.some(({ id }) => id === 0) || leftovers.length < leftover_tasks ? "ended tasks" : counted(leftover_tasks, "ended task");
  show("leftovers", heading("Leftovers"), leftovers.length === 0 ? faint("No ended task still owns memory.") : [
    table([
      textColumn("Task", (leftover) => label(leftover.label)),
      ID_COLUMN,
      textColumn("Kind", (leftover) => words(leftover.kind)),
      fieldColumn("Still owns", "used_bytes", bytes),
      textColumn("", (leftover) => leftover.id !== 0 && heapButton(leftover, "live")),
    ], leftovers, { key: (leftover) => leftover.id }),
    faint(`${bytes(leftover_bytes)} from ${owners}: results still in use, or a leak.`),
  ]);
}

