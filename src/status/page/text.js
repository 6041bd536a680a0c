// Numbers and labels as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

// Ties round as Rust's do, so that the page and the terminal agree.
const TENTHS = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false,
});

function bytes(value) {
  const power = value < 1024 ? 0 : Math.floor(Math.log2(value) / 10);
  return `${power ? TENTHS.format(value / 1024 ** power) : value} ${UNITS[power]}`;
}

function duration(seconds) {
  if (seconds < 0.01) return `${(seconds * 1000).toFixed(seconds ? 1 : 0)} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const count = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const sum = (items, pick) => items.reduce((total, item) => total + pick(item), 0);

// A dash for nothing lets the figures that matter stand out.
const orDash = (format, value) => (value ? format(value) : "–");

// "asked_to_spill" becomes "Asked to spill".
const words = (name) =>
  name[0].toUpperCase() + name.slice(1).replaceAll("_", " ").replace(/ gc$/, " GC");

// Shows control characters, and those that reorder text, as the library does in a terminal.
function printable(text) {
  const named = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
  const escape = (character) => named[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, escape);
}

// Drops the middle, because statements that start alike tend to differ at their ends.
function abridged(text) {
  const characters = [...text];
  return characters.length <= 36 ? text : [...characters.slice(0, 21), "…", ...characters.slice(-14)].join("");
}

// The viewer's clock at `time`, which counts from the runtime's start.
function clock(report, time) {
  const date = new Date(report.startedAt + 1000 * time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString([], { hourCycle: "h23" }) : date.toLocaleString();
}

