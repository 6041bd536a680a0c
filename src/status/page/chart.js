// Memory against its limits, over three lanes that mark spills, GCs and cancellations.

const PLOT = { left: 72, right: 8, top: 16, height: 150, laneHeight: 14 };
const RANGES = [[60, "1 min"], [600, "10 min"], [3600, "1 hour"]];

const LANES = [
  ["Spill", (sample) => (sample.spill_written_bytes || sample.spill_requests) && "violet"],
  ["GC", (sample) => (sample.full_gc && "red") || (sample.minor_gc && "amber")],
  ["Cancel", (sample) => sample.cancellations && "red"],
];

function describeSample(report, sample) {
  return present([
    clock(report, sample.time),
    sample.resident_bytes && `Resident ${bytes(sample.resident_bytes)}`,
    `Tasks ${bytes(sample.used_bytes)}`,
    sample.spill_written_bytes > 0 && `${bytes(sample.spill_written_bytes)} spilled`,
    sample.spill_requests > 0 && counted(sample.spill_requests, "spill request"),
    sample.minor_gc && "Minor GC",
    sample.full_gc && "Full GC",
    sample.cancellations > 0 && counted(sample.cancellations, "cancellation"),
  ]).join("\n");
}

function showChart(report, rangeSeconds) {
  const { uptime, samples: all } = report.history;
  // A young process fills the width instead of huddling at its right end.
  const start = Math.max(0, uptime - rangeSeconds);
  const samples = all
    .map((sample, place) => ({ ...sample, end: all[place + 1]?.time ?? uptime }))
    .filter((sample) => sample.end > start);
  const highest = (sample) => Math.max(sample.limit_bytes, sample.resident_bytes, sample.used_bytes);
  const most = Math.max(report.limit_bytes, ...samples.map(highest));

  const width = byId("chart").clientWidth;
  const [right, floor] = [width - PLOT.right, PLOT.top + PLOT.height];
  const bottom = floor + 6 + LANES.length * PLOT.laneHeight;
  const x = (time) => PLOT.left + ((right - PLOT.left) * Math.max(0, time - start)) / (uptime - start);
  const y = (size) => floor - (PLOT.height * size) / most;
  const span = (sample, least) => ({ x: x(sample.time), width: Math.max(least, x(sample.end) - x(sample.time)) });
  const steps = (field) =>
    samples.map((sample) => `${x(sample.time)},${y(sample[field])} ${x(sample.end)},${y(sample[field])}`).join(" ");
  const line = (field, style) => svg("polyline", { class: `line ${style}`, points: steps(field) });
  const text = (content, left, top, anchor, tone) =>
    svg("text", { x: left, y: top, "text-anchor": anchor, class: tone }, content);

  const gridStep = 2 ** Math.ceil(Math.log2(most / 4.5));
  const sizeAxis = [0, 1, 2, 3, 4].map((step) => step * gridStep).filter((size) => size <= most).map((size) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: right, y1: y(size), y2: y(size) }),
    text(bytes(size), PLOT.left - 6, y(size) + 4, "end"),
  ]);
  const timeAxis = [[start, "start"], [(start + uptime) / 2, "middle"], [uptime, "end"]].map(([time, anchor]) =>
    text(clock(report, time), x(time), bottom + 13, anchor));
  const lanes = LANES.map(([name, toneOf], place) => {
    const top = floor + 8 + place * PLOT.laneHeight;
    return svg("g", { "data-lane": name },
      text(name, PLOT.left - 6, top + 9, "end"),
      svg("line", { class: "grid", x1: PLOT.left, x2: right, y1: top + 5, y2: top + 5 }),
      samples.filter(toneOf).map((sample) =>
        svg("rect", { class: `mark ${toneOf(sample)}`, ...span(sample, 3), y: top, height: 10 })));
  });
  const probes = samples.map((sample) =>
    svg("rect", { class: "probe", ...span(sample, 1), y: PLOT.top, height: bottom - PLOT.top },
      svg("title", {}, describeSample(report, sample))));

  const { process } = report;
  const area = `${x(samples[0]?.time ?? start)},${floor} ${steps("used_bytes")} ${right},${floor}`;
  show("chart", svg("svg", { width, height: bottom + 18, role: "img", "aria-label": "Memory over time" },
    sizeAxis, timeAxis, lanes,
    svg("polygon", { class: "area blue", points: area }),
    line("used_bytes", "blue"),
    line("limit_bytes", "limit red"),
    process && [line("soft_limit_bytes", "limit amber"), line("resident_bytes", "ink")],
    probes));

  const key = (tone, name) => html("span", {}, swatch(tone), name);
  show("legend",
    process && key("ink", "Resident"),
    key("blue", "Used by tasks"),
    process && key("amber", `Soft limit ${bytes(process.soft_limit_bytes)} (Minor GC)`),
    key("red", process ? `Limit ${bytes(report.limit_bytes)} (Full GC)` : `Budget ${bytes(report.limit_bytes)}`));
  show("ranges", RANGES.map(([seconds, name]) =>
    html("button", { "data-range": seconds, "aria-pressed": seconds === rangeSeconds }, name)));
}

