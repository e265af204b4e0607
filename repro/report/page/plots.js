// Plots. Their legends are ordinary text beside them, so that no label can crowd one out.

const MAX_LINES = 40;
const MAX_TICKS = 12;
const PRINT_WIDTH = 660;
const RING = 16;
const LABEL_HEIGHT = 16;
const DIGIT_WIDTH = 8;
const DASHES = { solid: "", dash: "7 4", dot: "2 3", dashdot: "7 3 2 3" };
const GLYPHS = { circle: "●", square: "■", "triangle-up": "▲", diamond: "◆", "triangle-down": "▼" };

// Plotly reads a few tags in its labels.
const plain = (text) => shortened(String(text), 40).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const axis = (text, more) => ({ title: { text, standoff: 6 }, automargin: true, zeroline: false, ticklabelstandoff: 4, ...more });
const logAxis = (text, tickvals, ticktext) => axis(text, { type: "log", ...(tickvals.length <= MAX_TICKS && { tickvals, ticktext }) });
const heading = (text) => ({ text, font: { size: 14 } });
const lineLook = (curve) => ({
  name: plain(curve.name),
  visible: !curve.hidden,
  mode: curve.isCloud ? "markers" : "lines+markers",
  line: { color: curve.colour, dash: curve.dash },
  marker: { symbol: curve.marker, size: 7 },
  hoverlabel: { namelength: -1 },
});

// A search's LRs crowd at the edge. A label that would touch the one before it is left out.
function withSpacedTicks(xaxis, plotWidth) {
  if (!xaxis.tickvals) return xaxis;
  const ticks = xaxis.tickvals.map((value, at) => ({ value, text: xaxis.ticktext[at] })).sort((a, b) => a.value - b.value);
  const pixels = (0.7 * plotWidth) / Math.log(ticks.at(-1)?.value / ticks[0]?.value);
  const kept = [];
  for (const tick of ticks) {
    const last = kept.at(-1);
    const needed = last && (DIGIT_WIDTH * (last.text.length + tick.text.length + 1)) / 2;
    if (!last || pixels * Math.log(tick.value / last.value) >= needed) kept.push(tick);
  }
  return { ...xaxis, tickvals: pick(kept, "value"), ticktext: pick(kept, "text") };
}

// Plots are drawn as they come into view, so that a page of many panels opens at once.
const whenVisible = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) target.draw();
}, { rootMargin: "2500px" });
let isPrinting = false;

// `content` returns the traces and the layout. The node's `draw` asks it again.
function plot(content, className = "", onClick = null) {
  const node = element("div", { className: `plot ${className}` });
  node.draw = () => {
    whenVisible.unobserve(node);
    const [traces, layout] = content();
    const isNew = !node.data;
    // Under a finger, a drag scrolls the page.
    const canZoom = !matchMedia("(pointer: coarse), (max-width: 600px)").matches;
    // Paper is laid out only after this, so its width cannot be measured.
    const columns = node.parentNode.matches(".row") ? node.parentNode.children.length : 1;
    const width = isPrinting ? { width: PRINT_WIDTH / columns } : {};
    Plotly.react(node, traces, {
      margin: { t: (layout.title ? 36 : 14) + LABEL_HEIGHT * (layout.annotations?.length ?? 0), r: 12, b: 40, l: 48 },
      font: { family: "system-ui, sans-serif" },
      showlegend: false,
      hovermode: "closest",
      dragmode: canZoom && "zoom",
      ...width,
      ...layout,
      xaxis: withSpacedTicks(layout.xaxis, width.width ?? node.clientWidth),
    }, { responsive: !isPrinting, displaylogo: false, displayModeBar: canZoom && "hover", modeBarButtons: [["resetScale2d"]] });
    if (isNew && onClick) node.on("plotly_click", onClick);
  };
  whenVisible.observe(node);
  return node;
}

const drawAll = (parent) => parent.querySelectorAll(".plot").forEach((node) => node.draw());

function setPrinting(value) {
  if (value === isPrinting) return;
  isPrinting = value;
  drawAll(document);
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));

function swatch(look) {
  const part = (tag, attributes, ...children) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  };
  return part("svg", { width: 34, height: 14, "aria-hidden": true },
    part("path", { d: "M0 7H34", stroke: look.colour, "stroke-width": 2, "stroke-dasharray": DASHES[look.dash] }),
    part("text", { x: 17, y: 11, fill: look.colour, "text-anchor": "middle", "font-size": 12 }, GLYPHS[look.marker] ?? ""));
}

// A click hides a line in every plot of the section.
function legend(looks) {
  const entry = (look, index) => element("button", {
    ariaPressed: true,
    onclick: ({ currentTarget }) => {
      const section = currentTarget.closest("section");
      look.hidden = !look.hidden;
      for (const each of section.querySelectorAll(".legend")) each.children[index].ariaPressed = !look.hidden;
      drawAll(section);
    },
  }, swatch(look), look.name);
  const more = looks.length > MAX_LINES && `Only the first ${MAX_LINES} of ${looks.length} are drawn.`;
  return element("div", { className: "legend" }, looks.slice(0, MAX_LINES).map(entry), more);
}

function lossAgainstLr(panel) {
  const curves = panel.curves.slice(0, MAX_LINES);
  const lrs = sortedUnique(pick(panel.runs, "lr"));
  const traces = (curve) => {
    const { points } = curve;
    const x = pick(points, "lr");
    const silent = { visible: !curve.hidden, hoverinfo: "skip" };
    const marked = points.filter((point) => point.mark);
    const band = {
      ...silent, visible: silent.visible && !curve.isCloud, mode: "none", fill: "toself", fillcolor: `${curve.colour}2e`,
      x: [...x, ...[...x].reverse()], y: [...pick(points, "low"), ...pick(points, "high").reverse()],
    };
    const marks = {
      ...silent, mode: "markers", x: pick(marked, "lr"), y: pick(marked, "mean"),
      marker: {
        size: RING, color: curve.colour,
        symbol: marked.map((point) => (point.mark === "diverged" ? "x-thin-open" : "circle-open")),
      },
    };
    return [band, marks, { ...lineLook(curve), x, y: pick(points, "mean") }];
  };
  // Points can hide each other. A click within a mark is meant for the run that earned the mark.
  const open = ({ points: [hit] }) => {
    const gap = ({ point }) => Math.abs(hit.yaxis.l2p(point.mean) - hit.yaxis.l2p(hit.y));
    const nearest = curves[Math.floor(hit.curveNumber / 3)];
    const marked = [nearest, ...curves].filter((curve) => !curve.hidden)
      .map((curve) => ({ curve, point: curve.points.find((point) => point.lr === hit.x) }))
      .filter((each) => each.point?.mark && gap(each) <= RING / 2)
      .sort((a, b) => gap(a) - gap(b));
    const { curve, point } = marked[0] ?? { curve: nearest };
    const here = curve.runs.filter((run) => run.lr === hit.x && run.finished);
    location.hash = address(here.find((run) => run.verdict === point?.mark) ?? here[0]);
  };
  return plot(() => [curves.flatMap(traces), {
    xaxis: logAxis("peak learning rate", lrs, lrs.map(String)),
    yaxis: axis(panel.lossLabel),
  }], "loss-plot", open);
}

function sensitivityAgainstSize(title, part) {
  const points = [...new Map(data.sizeLines.flatMap((line) => line.points).map((p) => [p.size, p])).values()];
  const highest = data.sizeLines.flatMap((line) => line.points.flatMap((point) => point.parts))
    .reduce((top, { high, mean }) => Math.max(top, high ?? mean), 0.001);
  const trace = (line) => {
    const values = line.points.map((point) => point.parts[part]);
    const error_y = { array: values.map(({ high, mean }) => (high ?? mean) - mean), thickness: 1 };
    return { ...lineLook(line), x: pick(line.points, "size"), y: pick(values, "mean"), error_y };
  };
  return plot(() => [data.sizeLines.slice(0, MAX_LINES).map(trace), {
    title: heading(title),
    xaxis: logAxis("parameters", pick(points, "size"), pick(points, "label")),
    yaxis: axis("nats", { range: [0, 1.08 * highest] }),
  }], "short");
}

// The most extreme head at each probe, over a faint line for the training batches between them.
// `lines` returns pairs of a run and its look.
function attentionOverTraining(lines, shapes = {}) {
  const extreme = (key, batchKey, choose, yaxis) => plot(() => [
    [
      ...lines().filter(([run]) => hasEachStep(run)).map(([{ trace }, look]) => ({
        ...lineLook(look), mode: "lines", x: trace.batch_steps, y: trace[batchKey],
        name: "training batches", line: { color: `${look.colour}77`, width: 1 },
      })),
      ...lines().map(([{ trace }, look]) => ({
        ...lineLook(look), mode: "lines", x: trace.probe_steps,
        y: trace[key].map((probe) => (probe.flat().includes(null) ? null : choose(...probe.flat().map(Math.abs)))),
      })),
    ],
    { xaxis: axis("step"), yaxis: { ...yaxis }, ...shapes },
  ], "short");
  return element("div", { className: "row attention" },
    extreme("max_logit", "batch_max_logit", Math.max, axis("largest<br>attention logit", { type: "log", tickformat: ",.10~g" })),
    extreme("entropy", "batch_min_entropy", Math.min, axis("lowest head<br>entropy (nats)", { rangemode: "tozero" })));
}

const eachStepKey = (shown) => shown.some(hasEachStep) && quiet(
  "Bold lines are probes on fixed sequences. Faint lines are the extremes of the training batches, measured at every step.");

// A run's maps come from its training batches if it logged them, and otherwise from its probes.
const headsOf = ({ trace }) => (trace?.map_steps.length
  ? { steps: trace.map_steps, max_logit: trace.map_max_logit, entropy: trace.map_entropy, source: ", training batches" }
  : { steps: trace?.probe_steps ?? [], max_logit: trace?.max_logit, entropy: trace?.entropy ?? [], source: "" });

// Every run has the same colour scales, so that two maps can be compared by eye.
const TOP_ENTROPY = [...runs.values()]
  .reduce((top, run) => Math.max(top, ...headsOf(run).entropy.map((map) => Math.max(...map.flat()))), 0);
// A logit of -1000 has grown as much as one of 1000.
const HEAD_MAPS = {
  entropy: { title: "Attention entropy (nats)", scale: (value) => value, zmax: TOP_ENTROPY, colorbar: {} },
  max_logit: {
    title: "Largest |attention logit|", scale: (value) => Math.log10(Math.max(Math.abs(value), 1)), zmax: 6, reversescale: true,
    colorbar: { tickvals: [0, 2, 4, 6], ticktext: ["1", "100", "1e4", "1e6+"] },
  },
};

// Cells are centred on their steps, so the first would reach below step 0.
const stepAxis = (steps) => axis("step", steps.length > 1 ? { range: [steps[0], steps.at(-1)] } : {});

function headMap(run, key, prefix) {
  const { title, scale, colorbar, ...more } = HEAD_MAPS[key];
  const { steps, source, [key]: maps } = headsOf(run);
  const heads = maps[0].flatMap((layer, l) => layer.map((_, h) => [l, h]));
  const values = heads.map(([l, h]) => maps.map((map) => map[l][h]));
  const node = plot(() => [[{
    type: "heatmap", x: steps, y: heads.map(([l, h]) => `L${l} H${h}`),
    z: values.map((row) => row.map((value) => (value === null ? null : scale(value)))),
    customdata: values, hovertemplate: "step %{x}, %{y}: %{customdata}<extra></extra>",
    colorscale: "Viridis", zmin: 0, colorbar: { thickness: 12, ...colorbar }, ...more,
  }], { title: heading(prefix + title + source), xaxis: stepAxis(steps), yaxis: axis("", { autorange: "reversed" }) }], key);
  node.style.height = `${Math.min(700, 150 + 12 * heads.length)}px`;
  return node;
}

// Colours are in even shares, so that maps with any number of experts read alike.
function expertMap({ expertLoad: [steps, loads] }, prefix) {
  const experts = loads[0].flatMap((layer, l) => layer.map((_, e) => [l, e]));
  const shares = experts.map(([l, e]) => loads.map((load) => load[l][e]));
  const counts = loads[0].map((layer) => layer.filter((share) => share !== null).length);
  const node = plot(() => [[{
    type: "heatmap", x: steps, y: experts.map(([l, e]) => `L${l} E${e}`),
    z: shares.map((row, at) => row.map((share) => (share === null ? null : share * counts[experts[at][0]]))),
    customdata: shares, hovertemplate: "step %{x}, %{y}: %{customdata:.1%} of the load<extra></extra>",
    colorscale: "Viridis", zmin: 0, zmax: 3,
    colorbar: { thickness: 12, tickvals: [0, 1, 2, 3], ticktext: ["idle", "even", "2x", "3x+"] },
  }], { title: heading(`${prefix}Expert load`), xaxis: stepAxis(steps), yaxis: axis("", { autorange: "reversed" }) }], "expert-load");
  node.style.height = `${Math.min(700, 150 + 12 * experts.length)}px`;
  return node;
}

// A plot for each number that the runs' models logged, two to a row, with a line for each layer.
function scalarPlots(lines) {
  const kindOf = (name) => name.replace(/\/L\d+$/, "");
  const kinds = [...new Set(lines.flatMap(([run]) => Object.keys(run.scalars).map(kindOf)))].slice(0, MAX_LINES);
  const layerOf = (name) => Number(name.split("/L").at(-1));
  const dashes = Object.keys(DASHES);
  const traces = (kind) => lines.flatMap(([run, look]) => Object.entries(run.scalars)
    .filter(([name]) => kindOf(name) === kind)
    .map(([name, [x, y]], layer) => ({
      ...lineLook({ ...look, name, dash: dashes[layer % dashes.length] }), mode: "lines", x, y,
    })));
  const plots = kinds.map((kind) => plot(() => [traces(kind), {
    title: heading(plain(kind.replace(/^scalars\//, ""))), xaxis: axis("step"), yaxis: axis(""),
  }], "short scalar"));
  const layers = sortedUnique(lines.flatMap(([run]) => Object.keys(run.scalars).filter((name) => kindOf(name) !== name).map(layerOf)));
  const key = dashes.slice(0, layers.length).map((dash, at) => element("div", {},
    swatch({ colour: "#595959", dash }), `layer ${layers.filter((_, index) => index % dashes.length === at).join(", ")}`));
  return [
    plots.filter((_, at) => at % 2 === 0).map((_, row) => element("div", { className: "row" }, plots.slice(2 * row, 2 * row + 2))),
    key.length > 1 && element("div", { className: "quiet key" }, key),
  ];
}
