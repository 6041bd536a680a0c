// One task's heap profile. It is loaded only on a click, since the process reads its symbols for it.

const TOP_LINES = 10;
const MOMENTS = [["live", "Live"], ["peak", "At its peak"], ["failure", "At its failure"]];

const heapButton = (task, moment) =>
  html("button", { class: "plain", "data-heap": task.id, "data-moment": moment, "data-name": task.label }, "Heap profile");
const heapQuery = ({ task, moment }) => new URLSearchParams({ task, moment });

function topLines({ frames, sites }) {
  const lines = [...Map.groupBy(sites, (site) => site.stack[0])]
    .map(([place, sites]) => ({ frame: frames[place], bytes: sum(sites, (site) => site.bytes) }))
    .sort((a, b) => b.bytes - a.bytes);
  const code = ({ frame }) => !frame ? "Unknown code" :
    [html("b", {}, printable(frame.function)), " ", html("span", { class: "faint" }, placeOf(frame))];
  return table([fieldColumn("Holds", "bytes", bytes), textColumn("Allocated by", code, { class: "prose" })], lines.slice(0, TOP_LINES));
}

function whyNoProfile({ sampling }, moment) {
  const code = (text) => html("code", {}, text);
  if (!sampling) {
    return ["Heap sampling is off, or this task had no such moment. Turn it on with ", code("runtime.set_heap_sampling(true)"),
      ", or run ", code("weir"), " with ", code("--heap-profile FILE.pb.gz"), ". Only what is allocated after that is seen."];
  }
  return `This task ${moment === "failure" ? "has not been refused memory or cancelled, " : ""}has no samples, or ended too long ago.`;
}

function heapBody(report, view) {
  const { heap } = view;
  const profile = heap.loaded[heap.moment];
  if (!profile) return faint(heap.notice);
  if (!profile.sites) return faint(whyNoProfile(profile, heap.moment));
  if (profile.sites.length === 0) return faint("No sampled block was held at that moment. About one is sampled in every 512 KiB.");
  return [
    flameGraph(profile, heap),
    html("p", { class: "faint" }, `Estimated from samples, as of ${clock(report, profile.time)}. Click a frame to zoom. `,
      html("button", { class: "plain", "data-frames": heap.hasAllFrames ? "few" : "all", "aria-pressed": heap.hasAllFrames }, "All frames"), " ",
      !view.problem && html("a", { id: "pprof", href: `${base}heap.pb.gz?${heapQuery(heap)}`, download: "" }, "Download for pprof")),
    topLines(profile),
  ];
}

function showHeap(report, view) {
  const { heap } = view;
  byId("heap").hidden = !heap;
  const choice = ([moment, name]) => html("button", { "data-moment": moment, "aria-pressed": moment === heap.moment }, name);
  show("heap", heap && [
    html("div", { class: "heading" },
      html("h2", {}, `Heap profile of task ${heap.task}`),
      html("div", { class: "choices" }, MOMENTS.map(choice)),
      html("button", { id: "close-heap", class: "plain" }, "Close")),
    html("div", {}, heapBody(report, view)),
  ]);
}

// Loads the chosen moment anew, unless that would put new figures on a frozen page.
async function loadHeap(view, redraw) {
  const { heap } = view;
  const { moment } = heap;
  const tell = (notice) => {
    if (heap.moment === moment) heap.notice = notice;
    redraw();
  };
  const frozen = "The page is frozen. Unfreeze it to load this profile.";
  if (view.isFrozen) return tell(frozen);
  tell("Loading");
  try {
    const profile = await fetchJson(`heap.json?${heapQuery(heap)}`);
    if (view.isFrozen) return tell(frozen);
    heap.loaded[moment] = { ...profile, time: (Date.now() - latest.startedAt) / 1000 };
    redraw();
  } catch (error) {
    tell(`${describeFailure(error)}.`);
  }
}

