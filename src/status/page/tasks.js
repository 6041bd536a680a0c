// The table of tasks, which open into their operators and trackers.

const NOTABLE_STATES = ["spilling", "paused", "queued", "cancelled"];

const tasksIn = (report, state) => sum(report.totals, (total) => total[`${state}_tasks`]);

function largestHolder(task) {
  const holders = task.trackers.filter((tracker) => tracker.used_bytes > 0);
  return holders.sort((a, b) => b.used_bytes - a.used_bytes)[0];
}

function taskColumns(report, view) {
  const toggle = (task) => html("button", { "aria-expanded": view.open.has(task.id) }, label(task.label));
  const use = (task) => {
    const tone = task.used_bytes > (task.limit_bytes ?? Infinity) ? "red" : "blue";
    return [bytes(task.used_bytes), bar(task.limit_bytes ?? report.limit_bytes, [tone, task.used_bytes])];
  };
  const holder = (task) => {
    const tracker = largestHolder(task);
    return tracker ? label(tracker.label) : "–";
  };
  return present([
    textColumn("Task", toggle, { key: "label" }),
    ID_COLUMN,
    textColumn("State", (task) => badge(task.state), { key: "state" }),
    textColumn("Kind", (task) => words(task.kind), { key: "kind" }),
    report.groups.length > 0 && textColumn("Group", (task) => orDash(label, task.group), { key: "group" }),
    numberColumn("Used", use, { key: "used_bytes", hint: "Live bytes. The bar is against its own limit, else the runtime's" }),
    textColumn("Top holder", holder, { class: "holder", hint: "The operator or tracker that holds the most now" }),
    fieldColumn("Peak", "peak_bytes", bytes),
    fieldColumn("Limit", "limit_bytes", bytes, "Its own limit"),
    fieldColumn("Reserved", "reserved_bytes", bytes, "Reserved by it and not allocated yet"),
    fieldColumn("Revocable", "revocable_bytes", bytes, "What it could spill"),
    fieldColumn("Spilled", "spill_written_bytes", bytes, "Written to disk so far"),
    fieldColumn("Read back", "spill_read_bytes", bytes, "Read from disk so far"),
    fieldColumn("Waited", "paused_time", duration, "Time paused or queued, added up over its threads"),
    fieldColumn("Age", "elapsed_time", duration),
  ]);
}

const OPERATOR_COLUMNS = [
  textColumn("Operator", (operator) => label(operator.label), { key: "label" }),
  fieldColumn("Used", "used_bytes", bytes),
  fieldColumn("Peak", "peak_bytes", bytes),
  fieldColumn("Rows in", "input_rows", count),
  fieldColumn("Rows out", "output_rows", count),
  fieldColumn("Busy", "busy_time", duration, "Time in its calls, added up over its drivers"),
  fieldColumn("Drivers", "drivers", count),
  fieldColumn("Revoked", "revocations", count, "How often it was told to give memory back"),
  numberColumn("Spilled", (operator) => orDash(bytes, operator.spill.written_bytes), { key: "written_bytes" }),
  numberColumn("On disk now", (operator) => orDash(bytes, operator.spill.disk_bytes)),
];

function spillNote({ spill, ...operator }) {
  const moved = (verb, rows, blocks, raw, stored) =>
    `${verb} ${counted(rows, "row")} in ${counted(blocks, "block")}, ${bytes(raw)} (${bytes(stored)} on disk).`;
  const times = Object.entries({
    partition: operator.partition_time, serialise: operator.serialise_time, sort: operator.sort_time,
    recover: operator.recover_time, encode: spill.encode_time, decode: spill.decode_time,
    write: spill.write_time, read: spill.read_time, "I/O queue": spill.queue_time,
  }).filter(([, time]) => time > 0);
  return present([
    moved("Wrote", operator.written_rows, spill.written_blocks, spill.written_raw_bytes, spill.written_bytes),
    spill.read_blocks > 0 && moved("Read", operator.read_rows, spill.read_blocks, spill.read_raw_bytes, spill.read_bytes),
    `${counted(spill.files, "file")} now, ${count(spill.total_files)} in total.`,
    operator.largest_partition_rows != null &&
      `Partitions of ${count(operator.smallest_partition_rows)} to ${count(operator.largest_partition_rows)} rows, ` +
      `recursion depth ${operator.recursion_depth}.`,
    `Time: ${times.map(([name, time]) => `${name} ${duration(time)}`).join(", ")}.`,
  ]).join(" ");
}

function operatorTable(operators) {
  const note = (operator) => noteRow(OPERATOR_COLUMNS, spillNote(operator));
  const row = (operator) => [rowOf(OPERATOR_COLUMNS, operator, { class: "operator" }), operator.spilled && note(operator)];
  return table(OPERATOR_COLUMNS, operators, { row });
}

function trackerTable(trackers) {
  const flatten = (list, depth) => list.flatMap((tracker) => [{ ...tracker, depth }, ...flatten(tracker.trackers, depth + 1)]);
  const name = (tracker) => html("span", { style: `padding-left: ${tracker.depth * 16}px` }, label(tracker.label));
  const columns = [textColumn("Tracker", name), fieldColumn("Used", "used_bytes", bytes), fieldColumn("Peak", "peak_bytes", bytes)];
  return table(columns, flatten(trackers, 0));
}

function taskDetails(task, operators) {
  const title = html("div", { class: "heading" }, faint(`Task ${task.id}: ${printable(task.label)}`), heapButton(task, "live"));
  if (operators.length > 0) {
    return [title, operatorTable(operators), html("details", {}, html("summary", {}, "All trackers"), trackerTable(task.trackers))];
  }
  return [title, task.trackers.length > 0 ? trackerTable(task.trackers) : faint("It has no operators or trackers.")];
}

// Says what the list leaves out.
function taskNotes(report, view, listed) {
  const [loaded, all] = [report.tasks.length, activeTasks(report)];
  if (loaded < all && report.taskQuery !== taskQuery(report, view)) {
    return faint(`This covers only the ${count(loaded)} of ${counted(all, "task")} that the page had loaded.`);
  }
  if (loaded < report.matching_tasks) {
    return faint(`${count(listed)} of ${count(report.matching_tasks)} are listed. `,
      !view.isFrozen && !view.problem && html("button", { id: "more" }, "Show more"));
  }
  const ended = view.find.trim() && listedEndedTasks(report, view).length;
  return (listed === 0 || ended > 0) && faint(
    listed === 0 && (all === 0 ? "No task is running. " : "No running task matches. "),
    ended > 0 && `The search finds ${counted(ended, "ended task")}, below.`);
}

function showTasks(report, view) {
  show("states", ["", ...NOTABLE_STATES].map((state) =>
    html("button", { "data-state": state, "aria-pressed": state === view.state },
      state ? [swatch(state), `${words(state)} ${count(tasksIn(report, state))}`] : "All")));

  const columns = taskColumns(report, view);
  const order = view.descending ? "descending" : "ascending";
  const header = (column) => !column.key ? headerOf(column) :
    html("th", { class: column.class, title: column.hint, "aria-sort": column.key === view.sort ? order : null },
      html("button", { "data-sort": column.key }, column.title));
  const row = (task) => [
    rowOf(columns, task, { class: "task", "data-task": task.id, "data-key": task.id }),
    view.open.has(task.id) &&
      html("tr", { class: "details", "data-key": `details ${task.id}` },
        html("td", { colspan: columns.length }, html("div", {}, taskDetails(task, report.operators[task.id])))),
  ];
  const tasks = listedTasks(report, view);
  show("tasks", table(columns, tasks, { header, row }), taskNotes(report, view, tasks.length));
}

