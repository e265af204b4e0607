// The overview: the answer, then a section for each panel.

const SYMBOLS = { stable: "·", spiked: "^", degraded: "↓", diverged: "×" };

function verdictGrid(panel) {
  const lrs = sortedUnique(pick(panel.runs, "lr"));
  const chip = (run) => {
    const title = `${runTitle(run)}: ${verdictOf(run)}${run.cause ? `, ${causeOf(run)}` : ""}`;
    const className = `chip ${run.finished ? run.verdict : ""}${run.risk ? " at-risk" : ""}`;
    const symbol = run.finished ? (data.causeLetters[run.cause] ?? SYMBOLS[run.verdict]) : "?";
    return element("button", { className, title, ariaLabel: title, onclick: () => { location.hash = address(run); } }, symbol);
  };
  if (lrs.length > MAX_TICKS) {
    return table([["variant", "runs, by rising LR"], ...panel.curves.map((curve) => [curve.name, curve.runs.map(chip)])], "grid");
  }
  const row = (curve) => [curve.name, ...lrs.map((lr) => curve.runs.filter((run) => run.lr === lr).map(chip))];
  return table([["LR", ...lrs.map(String)], ...panel.curves.map(row)], "grid");
}

function gridKey(panel) {
  const causes = new Set(pick(panel.runs, "cause"));
  const entries = [
    ...Object.entries(SYMBOLS).map(([verdict, symbol]) => [verdict, symbol, verdict]),
    ...(panel.runs.some((run) => run.risk) ? [["at-risk", "·", "at risk"]] : []),
    ["", "?", "no result"],
    ...Object.entries(data.causeLetters).filter(([cause]) => causes.has(cause)).map(([cause, letter]) => ["", letter, data.causes[cause]]),
  ];
  const item = ([verdict, symbol, text]) => element("div", {}, element("span", { className: `chip ${verdict}` }, symbol), text);
  return element("div", { className: "quiet key" }, entries.map(item));
}

function failures(panel) {
  const toRun = (run) => link(address(run), `LR ${run.lr}${seedOf(run)}`);
  const item = (curve) => (kind) => element("li", {},
    `${curve.name}: ${kind.runs.length} ${kind.heading}. `, joined(kind.runs.map((id) => toRun(runs.get(id)))));
  return element("ul", { className: "failures" }, panel.curves.map((curve) => curve.failures.map(item(curve))));
}

// At first it shows the highest LR that most variants have, where they differ most.
function attentionByVariant(panel) {
  const probedAt = (lr) => panel.curves.slice(0, MAX_LINES)
    .map((curve) => [curve.runs.find((run) => run.lr === lr && isProbed(run)), curve]).filter(([run]) => run);
  const lrs = sortedUnique(pick(panel.runs.filter(isProbed), "lr"));
  if (!lrs.length) return [];
  const first = lrs.reduce((best, lr) => (probedAt(lr).length >= probedAt(best).length ? lr : best));
  const select = element("select", { ariaLabel: "LR of the attention curves", onchange: () => drawAll(plots) },
    lrs.map((lr) => element("option", { selected: lr === first }, String(lr))));
  const plots = attentionOverTraining(() => probedAt(Number(select.value)));
  return [element("h3", {}, "Attention over training, at LR ", select), figure(plots, legend(panel.curves), quiet("Each line is a variant's first seed."), eachStepKey(panel.runs))];
}

function panelSection(panel, index) {
  return element("section", { id: `panel-${index + 1}` },
    element("h2", {}, panel.title || "Loss against learning rate"),
    panel.budget !== data.panels[data.advisedPanel].budget && quiet(panel.budget),
    figure(lossAgainstLr(panel), legend(panel.curves), index === 0 && quiet("Lines are means and bands are ranges over seeds. A ring marks a degraded run, and a cross a diverged one. Click a point to open its run."),
      panel.curves.some((curve) => curve.isCut) && quiet("A loss that is NaN, or far above the rest, is drawn just over the others."),
      table(panel.table, "numbers")),
    index === 0 && quiet(data.legend),
    panel.differences.length > 1 && [element("h3", {}, "Each variant minus its baseline (below 0 is better)"), table(panel.differences, "numbers", 2)],
    element("h3", { id: `failures-${index + 1}` }, "What went wrong"),
    element("p", { className: "tally" }, panel.tally),
    failures(panel),
    element("h3", {}, "Each square is a run. Click one to open it."),
    figure(verdictGrid(panel), gridKey(panel)),
    attentionByVariant(panel));
}

// "0.1M (width 64, ...)" is "0.1M" in the menu, if that still tells the panels apart.
const briefTitles = data.panels.map((panel) => panel.title.replace(/ \(width.*?\)/, ""));
const menuTitles = [briefTitles.map((title) => title.split(", ")[0]), briefTitles, pick(data.panels, "title")]
  .find((titles, index) => new Set(titles).size === titles.length || index === 2)
  .map((title) => shortened(title, 50) || "Curves");

function answer() {
  const [headline, ...grounds] = data.advice;
  const troubled = data.panels.flatMap((panel, index) => (panel.curves.some((curve) => curve.failures.length) ? [index] : []));
  const toList = (index) => link(`#failures-${index + 1}`, data.panels.length > 1 ? menuTitles[index] : "the list");
  return element("div", {},
    element("p", { className: "headline" }, headline),
    grounds.map((text) => element("p", {}, text)),
    element("p", {}, data.tally, troubled.length > 0 && [" See ", ...joined(troubled.slice(0, MAX_LINES).map(toList)), "."]),
    quiet(data.panels[data.advisedPanel].budget, " The last section explains the ", link("#terms", "terms"), ".",
      data.notes.length > 0 && [" Read the ", link("#notes", "notes"), " before you rely on these numbers."]));
}

byId("progress").textContent = data.progress;
byId("answer").append(answer());
for (const [name, words] of Object.entries(data.variants)) byId("variants").append(element("dt", {}, name), element("dd", {}, words));
byId("notes").hidden = !data.notes.length;
byId("notes").append(element("ul", {}, data.notes.map((note) => element("li", {}, note))));
data.panels.forEach((panel, index) => byId("panels").append(panelSection(panel, index)));
if (data.sizeLines.length) {
  byId("by-size").hidden = false;
  byId("size-plots").append(...data.parts.map(sensitivityAgainstSize));
  byId("size-plots").firstChild.id = "size-plot";
  byId("by-size").append(legend(data.sizeLines), quiet("Sensitivity is the loss given up, on average, by a random LR of the grid. Its two sides come from LRs below and above the best. Bars are 95% intervals over seeds."));
}
if (data.transfer.rows.length) showTransfer(byId("transfer"));
for (const item of [
  link("#top", "Answer"),
  ...(data.transfer.rows.length ? [link("#transfer", "Transfer")] : []),
  ...(data.sizeLines.length ? [link("#by-size", "By size")] : []),
  ...menuTitles.map((title, index) => link(`#panel-${index + 1}`, title)),
  ...(data.notes.length ? [link("#notes", "Notes")] : []),
  link("#terms", "Terms"),
]) byId("contents").append(item);
followAddress();
