// Polls the server, and turns clicks into the next view.

const POLL_MILLIS = 1000;
// A hidden tab still polls, or it would miss how the process ended.
const HIDDEN_POLL_MILLIS = 2000;
const TIMEOUT_MILLIS = 10_000;
const TASKS_PER_STEP = 50;
const TEXT_COLUMNS = ["label", "kind", "group"];

// The page may be under any prefix, with or without a trailing slash.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

const view = {
  sort: "used_bytes", descending: true, state: "", limit: TASKS_PER_STEP, open: new Set(), range: 60,
  isFrozen: false,
  // The heap profile that is open: its task, its moment, and what has been loaded for each moment.
  heap: null,
  // Why the last poll failed.
  problem: null,
  get find() { return byId("find").value; },
};
// The last report that came, and the one that is drawn. They differ only while the page is frozen.
let latest = null;
let shown = null;
let timer;
let request;

function showConnection() {
  const asOf = shown && clock(shown, shown.history.uptime);
  const state = view.isFrozen ? "Frozen at" : view.problem ? "This is how it stood at" : "Live,";
  document.body.classList.toggle("lost", Boolean(view.problem));
  show("connection", present([view.problem && `${view.problem}.`, asOf && `${state} ${asOf}`]).join(" ") || "Loading");
  byId("freeze").setAttribute("aria-pressed", view.isFrozen);
}

function draw() {
  if (!view.isFrozen || !shown) shown = latest;
  showConnection();
  if (!shown) return;
  document.querySelector("main").hidden = false;
  showChart(shown, view.range);
  for (const panel of [showSummary, showResident, showTasks, showHeap, showKinds, showGroups, showSpill, showActions, showEnded, showLeftovers]) {
    panel(shown, view);
  }
}

async function fetchJson(path, signal) {
  const response = await fetch(base + path, { signal });
  if (!response.ok) throw new Error(`The server answered ${response.status}`);
  return response.json();
}

async function fetchReport(signal) {
  const query = taskQuery(latest, view);
  const report = await fetchJson(`snapshot.json?${query}&keep=${[...view.open]}`, signal);
  // Kept while it is about right, so that times on the page do not flicker by a second.
  const startedAt = Date.now() - 1000 * report.history.uptime;
  return { ...report, taskQuery: query, startedAt: Math.abs(startedAt - latest?.startedAt) < 2000 ? latest.startedAt : startedAt };
}

const describeFailure = (error) => (error.name === "Error" ? error.message : "No answer from the process");

// One request at a time, so that a slow server is never given more to do.
async function poll() {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  try {
    latest = await fetchReport(AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MILLIS)]));
    view.problem = null;
  } catch (error) {
    if (!signal.aborted) view.problem = describeFailure(error);
  }
  if (signal.aborted) return;
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MILLIS : POLL_MILLIS);
  if (!document.hidden) draw();
}

function refresh() {
  draw();
  if (latest && latest.taskQuery !== taskQuery(latest, view)) poll();
}

function chooseHeap({ heap: task, name, moment }) {
  if (task && task !== view.heap?.task) view.heap = { task, name, loaded: {}, hasAllFrames: false };
  Object.assign(view.heap, { moment, zoom: "" });
  loadHeap(view, draw);
  if (task) byId("heap").focus();
}

document.addEventListener("click", ({ target }) => {
  const control = target.closest("button, [data-task]");
  // Dragging over a row's text ends in a click too.
  if (!control || (control.dataset.task && !getSelection().isCollapsed)) return;
  const { sort, state, range, moment, zoom, frames } = control.dataset;
  if (moment) return chooseHeap(control.dataset);
  const task = Number(control.closest("[data-task]")?.dataset.task);
  if (control.id === "freeze") {
    view.isFrozen = !view.isFrozen;
    if (view.heap && !view.heap.loaded[view.heap.moment]) loadHeap(view, draw);
  } else if (control.id === "close-heap") {
    view.heap = null;
  } else if (zoom) {
    view.heap.zoom = zoom;
  } else if (frames) {
    Object.assign(view.heap, { hasAllFrames: frames === "all", zoom: "" });
  } else if (control.id === "more") {
    view.limit += TASKS_PER_STEP;
  } else if (range) {
    view.range = Number(range);
  } else if (sort) {
    view.descending = sort === view.sort ? !view.descending : !TEXT_COLUMNS.includes(sort);
    view.sort = sort;
  } else if (state != null) {
    view.state = state;
  } else if (!view.open.delete(task)) {
    view.open.add(task);
  }
  refresh();
});

byId("find").addEventListener("input", refresh);
document.addEventListener("visibilitychange", draw);
addEventListener("resize", draw);

byId("json-link").href = `${base}snapshot.json`;
byId("metrics-link").href = `${base}metrics`;
poll();
