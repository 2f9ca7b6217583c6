// Builds elements. Whatever is not already an element goes in as text, so no name or log line
// from a user can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const section = (title, ...children) =>
  html("section", {}, title && html("h2", {}, title), children);

export const badge = (state) => html("span", { class: `badge ${state}` }, state);

export const notice = (tone, ...children) => html("div", { class: `notice ${tone}` }, children);

export const link = (kind, name, text = name) =>
  html("a", { href: `#/${kind}/${encodeURIComponent(name)}` }, text);

const JSON_CHARACTERS = 100_000;

export function json(summary, value) {
  const text = JSON.stringify(value, null, 1);
  const rest = text.length > JSON_CHARACTERS && "\n… (too long to show in full)";
  return html("details", {}, html("summary", {}, summary), html("pre", {}, text.slice(0, JSON_CHARACTERS), rest));
}

export function facts(pairs) {
  const shown = Object.entries(pairs).filter(([, value]) => value != null);
  const fact = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
  return html("dl", {}, shown.map(fact));
}

// A column is [heading, cell of an item, whether it holds numbers].
export function table(items, columns, whenEmpty = "None.") {
  if (!items.length) return html("p", { class: "faint" }, whenEmpty);
  const aligned = (isNumber) => (isNumber ? { class: "number" } : {});
  const row = (tag, content) =>
    html("tr", {}, columns.map((column) => html(tag, aligned(column[2]), content(column))));
  return html(
    "table",
    {},
    html("thead", {}, row("th", ([heading]) => heading)),
    html("tbody", {}, items.map((item) => row("td", ([, cell]) => cell(item)))),
  );
}

// Replaces only what has changed, so that a selection, a scroll position or an open fold stays.
export function update(parent, wanted) {
  const children = wanted.flat(Infinity).filter(Boolean);
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) return parent.append(child);
    const folds = child.querySelectorAll("details");
    old.querySelectorAll("details").forEach((fold, at) => folds[at] && (folds[at].open = fold.open));
    if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}
