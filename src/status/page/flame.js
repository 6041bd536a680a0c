// A heap profile as a flame graph: the task on top, then its operators, then their calls.

const FLAME = { rowHeight: 20, leastShare: 0.002, keptCallers: 3 };

const isStandardLibrary = ({ function: name, file }) =>
  file ? /^\/rustc\/|\/rustlib\/src\//.test(file) : /^<?(std|core|alloc)::/.test(name);
const placeOf = ({ file, line }) => (file ? `${printable(file)}${line ? `:${line}` : ""}` : "");

function callTree({ frames, sites }, taskName, hasAllFrames) {
  const node = (parent, key, fields) => ({ parent, path: `${parent?.path ?? ""}/${key}`, bytes: 0, children: new Map(), ...fields });
  const child = (parent, key, fields) =>
    parent.children.get(key) ?? parent.children.set(key, node(parent, parent.children.size, fields)).get(key);
  const root = node(null, 0, { name: taskName, tone: "grey" });
  for (const { bytes, operator, stack } of sites) {
    let at = operator == null ? root : child(root, operator, { name: operator, tone: "violet" });
    const calls = stack.filter((place, depth) => hasAllFrames || depth === 0 || !isStandardLibrary(frames[place]));
    for (const place of calls.reverse()) {
      at = child(at, place, { name: frames[place].function, place: placeOf(frames[place]), tone: "blue", isCall: true });
    }
    if (at.isCall) at.tone = "amber";
    for (; at; at = at.parent) at.bytes += bytes;
  }
  return root;
}

// The calls from `first` down that all hold the same bytes.
function chainFrom(first) {
  const chain = [first];
  for (let next; (next = chain.at(-1).children.values().next().value)?.bytes === first.bytes;) chain.push(next);
  return chain;
}

function findNode(node, path) {
  const next = [...node.children.values()].find((child) => `${path}/`.startsWith(`${child.path}/`));
  return next ? findNode(next, path) : node;
}

function flameGraph(profile, { name, zoom, hasAllFrames }) {
  const root = callTree(profile, name, hasAllFrames);
  const top = findNode(root, zoom);
  const describe = (node) =>
    `${printable(node.name)}${node.place ? ` at ${node.place}` : ""}: ${bytes(node.bytes)}, ${Math.round((100 * node.bytes) / root.bytes)}%`;
  const boxes = [];
  let rows = 0;
  const put = (node, row, left, attributes, text) => {
    rows = Math.max(rows, row + 1);
    const style = `top: ${row * FLAME.rowHeight}px; left: ${(100 * left) / top.bytes}%; width: ${(100 * node.bytes) / top.bytes}%`;
    boxes.push(html("button", { style, "data-key": node.path, ...attributes }, text));
  };
  const lay = (first, row, left) => {
    const chain = first.isCall && first !== top && !hasAllFrames ? chainFrom(first) : [first];
    // An executor's frames would otherwise fill the screen before any stack parts from another.
    if (chain.length > FLAME.keptCallers + 1) {
      const folded = chain.splice(0, chain.length - FLAME.keptCallers);
      put(first, row++, left, { class: "grey", "data-frames": "all", title: "Show all frames" }, `⋯ ${folded.length} callers`);
    }
    for (const node of chain) {
      put(node, row++, left, { class: node.tone, "data-zoom": node.path, title: describe(node) }, printable(node.name));
    }
    for (const child of [...chain.at(-1).children.values()].sort((a, b) => b.bytes - a.bytes)) {
      if (child.bytes >= FLAME.leastShare * top.bytes) lay(child, row, left);
      left += child.bytes;
    }
  };
  lay(top, 0, 0);
  return [
    html("p", { id: "zoomed" }, describe(top), " ", top !== root && html("button", { class: "plain", "data-zoom": root.path }, "Zoom out")),
    html("div", { id: "flame", style: `height: ${rows * FLAME.rowHeight}px` }, boxes),
  ];
}

