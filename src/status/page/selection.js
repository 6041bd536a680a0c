// Which tasks to list. The page sorts and filters the report that it has, so that it can do so while
// it is frozen and after the process has ended. The server only picks when there are too many to send.

const STATES_BY_URGENCY = ["running", "queued", "spilling", "paused", "cancelled"];

const activeTasks = (report) => sum(report.totals, (total) => total.tasks);

function taskQuery(report, { sort, descending, limit, find, state }) {
  const filter = report && activeTasks(report) > limit && { ...(find && { find }), ...(state && { state }) };
  return String(new URLSearchParams({ sort, descending, limit, ...filter }));
}

const isFound = (task, view) =>
  [task.label, task.group ?? ""].some((text) => text.toLowerCase().includes(view.find.trim().toLowerCase()));

function sortKey(report, task, field) {
  if (field === "state") return STATES_BY_URGENCY.indexOf(task.state);
  if (field === "kind") return report.totals.findIndex((total) => total.kind === task.kind);
  // Numbers in a name go by their value: #11 comes before #100.
  if (field === "label" || field === "group") return (task[field] ?? "").replace(/\d+/g, (digits) => digits.padStart(40, "0"));
  return task[field] ?? -1;
}

function listedTasks(report, view) {
  const sign = view.descending ? -1 : 1;
  return report.tasks
    .filter((task) => isFound(task, view) && (!view.state || task.state === view.state))
    .map((task) => ({ task, key: sortKey(report, task, view.sort) }))
    .sort((a, b) => sign * ((a.key > b.key) - (a.key < b.key)) || a.task.id - b.task.id)
    .map(({ task }) => task);
}

const listedEndedTasks = (report, view) => report.history.ended_tasks.filter((task) => isFound(task, view));

