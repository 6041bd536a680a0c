// Polls the server, and turns clicks into the next request.

const POLL_MILLIS = 1000;
const TIMEOUT_MILLIS = 10_000;
const TASKS_PER_STEP = 50;
const TEXT_COLUMNS = ["label", "kind", "group"];

// The page may be under any prefix, with or without a trailing slash.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

const view = { sort: "used_bytes", descending: true, find: "", state: "", limit: TASKS_PER_STEP, open: new Set(), range: 60 };
let latest = null;
let isFrozen = false;
let timer;
let request;

function draw() {
  if (!latest) return;
  document.querySelector("main").hidden = false;
  showChart(latest, view.range);
  showTasks(latest, view);
  for (const panel of [showSummary, showResident, showKinds, showGroups, showSpill, showActions, showEnded, showLeftovers]) {
    panel(latest);
  }
}

async function fetchReport(signal) {
  const { sort, descending, find, limit, state, open } = view;
  const query = new URLSearchParams({ sort, descending, find, limit, open: [...open], ...(state && { state }) });
  const response = await fetch(`${base}snapshot.json?${query}`, { signal });
  if (!response.ok) throw new Error(`The server answered ${response.status}`);
  const report = await response.json();
  // Kept while it is about right, so that times on the page do not flicker by a second.
  const startedAt = Date.now() - 1000 * report.history.uptime;
  return { ...report, startedAt: Math.abs(startedAt - latest?.startedAt) < 2000 ? latest.startedAt : startedAt };
}

function showConnection(problem) {
  const asOf = latest ? clock(latest, latest.history.uptime) : "";
  const live = isFrozen ? `Frozen at ${asOf}` : `Live, ${asOf}`;
  document.body.classList.toggle("lost", Boolean(problem));
  show("connection", problem ? `${problem}. ${asOf && `This is how it stood at ${asOf}.`}` : live);
}

function stopPolling() {
  clearTimeout(timer);
  request?.abort();
}

// One request at a time, so that a slow server is never given more to do.
async function poll() {
  stopPolling();
  const { signal } = (request = new AbortController());
  try {
    latest = await fetchReport(AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MILLIS)]));
    showConnection();
  } catch (error) {
    if (signal.aborted) return;
    showConnection(error.name === "Error" ? error.message : "No answer from the process");
  }
  if (!isFrozen && !document.hidden) timer = setTimeout(poll, POLL_MILLIS);
  draw();
}

function freeze() {
  isFrozen = !isFrozen;
  byId("freeze").setAttribute("aria-pressed", isFrozen);
  stopPolling();
  if (isFrozen) showConnection();
  else poll();
}

document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-sort], [data-state], [data-task], [data-range], #more, #freeze");
  if (!control) return;
  if (control.id === "freeze") return freeze();
  const { sort, state, task, range } = control.dataset;
  if (range) {
    view.range = Number(range);
    return draw();
  }
  if (sort) {
    view.descending = sort === view.sort ? !view.descending : !TEXT_COLUMNS.includes(sort);
    view.sort = sort;
  } else if (task) {
    if (!view.open.delete(Number(task))) view.open.add(Number(task));
  } else if (control.id === "more") {
    view.limit += TASKS_PER_STEP;
  } else {
    view.state = state;
  }
  poll();
});

byId("find").addEventListener("input", ({ target }) => {
  view.find = target.value;
  poll();
});
// A tab that nobody looks at costs the process nothing.
document.addEventListener("visibilitychange", () => !document.hidden && !isFrozen && poll());
addEventListener("resize", draw);

byId("json-link").href = `${base}snapshot.json`;
byId("metrics-link").href = `${base}metrics`;
poll();
