"use strict";

// The page's data, and the small pieces that the overview and a run's view are built from.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const pick = (items, key) => items.map((item) => item[key]);
const sortedUnique = (values) => [...new Set(values)].sort((a, b) => a - b);
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length / 2)}…${text.slice(-length / 2)}` : text);

const runs = new Map();
for (const panel of data.panels) {
  panel.runs = panel.curves.flatMap((curve) => curve.runs);
  for (const curve of panel.curves) {
    for (const run of curve.runs) runs.set(run.id, Object.assign(run, { curve, panel }));
  }
}
const isProbed = (run) => Boolean(run.trace?.probe_steps.length);
const hasEachStep = (run) => Boolean(run.trace?.batch_steps.length);
const verdictOf = (run) => (run.risk ? `${run.verdict}, at risk` : run.verdict);
const seedOf = (run) => (run.seed === "" ? "" : `, seed ${run.seed}`);
const runTitle = (run) => `${run.curve.name}, LR ${run.lr}${seedOf(run)}`;
const address = (run, other) => `#${new URLSearchParams({ run: run.id, ...(other && { vs: other.id }) })}`;

// Children are nodes or text, never markup: labels come from users' files.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const link = (href, text) => element("a", { href }, text);
const quiet = (...children) => element("p", { className: "quiet" }, children);
// On paper, a plot stays on one page with its legend.
const figure = (...children) => element("div", { className: "figure" }, children);
const joined = (nodes) => nodes.flatMap((node, index) => (index ? [" · ", node] : [node]));

// The first `names` columns hold labels, which may wrap. A narrow page shows each cell's heading.
function table([header, ...rows], className, names = 1) {
  const cell = (content, column) => {
    const node = element("td", { className: column < names ? "name" : "" }, content);
    node.dataset.label = header[column];
    return node;
  };
  return element("div", { className: "scroll" }, element("table", { className },
    element("thead", {}, element("tr", {}, header.map((text) => element("th", {}, text)))),
    element("tbody", {}, rows.map((cells) => element("tr", {}, cells.map(cell))))));
}
