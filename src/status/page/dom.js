// Builds elements. A string only ever becomes a text node or an attribute's value, never markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Updates in place, so that a refresh keeps focus, selection, scrolling and a click under way.
// An element with a `data-key` is only ever updated from one with the same key.
function patch(parent, children) {
  const keyOf = (node) => node.dataset?.key ?? node.nodeName;
  const unused = Map.groupBy(parent.childNodes, keyOf);
  const nodes = children.map((next) => update(unused.get(keyOf(next))?.shift(), next));
  for (const node of [...unused.values()].flat()) node.remove();

  // Moving a node drops its focus and selection, so the others move around such a node.
  const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
  const isAhead = (node, of) => of?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || (isInUse(node) && isAhead(node, place))) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function update(old, next) {
  if (!old || old.isEqualNode(next)) return old ?? next;
  if (old.nodeType === Node.TEXT_NODE) return Object.assign(old, { data: next.data });
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the viewer's choice.
    if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) old.setAttribute(name, value);
  patch(old, [...next.childNodes]);
  return old;
}

const show = (id, ...children) => patch(byId(id), [...html("div", {}, children).childNodes]);

const faint = (...children) => html("p", { class: "faint" }, children);
const badge = (name) => html("span", { class: `badge ${name}` }, words(name));
const swatch = (tone) => html("span", { class: `swatch ${tone}` });
const label = (text) => html("span", { class: "label", title: printable(text) }, abridged(printable(text)));

// Each part is a tone and a size.
function bar(whole, ...parts) {
  const width = (size) => `width: ${Math.min(100, (100 * size) / (whole || 1))}%`;
  return html("div", { class: "bar" }, parts.map(([tone, size]) => html("span", { class: tone, style: width(size) })));
}

// A column has a `title` and a `cell` function, and may have a `class`, a `hint` and a sort `key`.
const textColumn = (title, cell, more) => ({ title, cell, ...more });
const numberColumn = (title, cell, more) => ({ title, cell, class: "number", ...more });
const fieldColumn = (title, key, format, hint) =>
  numberColumn(title, (item) => orDash(format, item[key]), { key, hint });
const ID_COLUMN = numberColumn("Id", (task) => task.id, { key: "id", hint: "Other tasks' errors name it by this" });

const headerOf = (column) => html("th", { class: column.class, title: column.hint }, column.title);
const rowOf = (columns, item, attributes = {}) =>
  html("tr", attributes, columns.map((column) =>
    html("td", { class: column.class, "data-field": column.key }, column.cell(item))));

// A row of running text, which wraps to what is in view however wide its table is.
const noteRow = (columns, text, attributes = {}) =>
  html("tr", { class: "note", ...attributes }, html("td", { colspan: columns.length }, html("div", {}, text)));

function table(columns, items, { header = headerOf, key, row = (item) => rowOf(columns, item, { "data-key": key?.(item) }) } = {}) {
  const head = html("thead", {}, html("tr", {}, columns.map(header)));
  return html("div", { class: "scroll" }, html("table", {}, head, html("tbody", {}, items.map(row))));
}

