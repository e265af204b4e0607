// One run's view, alone or beside another. The address alone decides what it shows.

const MAX_CHOICES = 500;
// Beside a run of another panel, a title also says which panel, and so which size.
const titleBeside = (run, other) => (other && other.panel !== run.panel
  ? `${menuTitles[data.panels.indexOf(run.panel)]}, ${runTitle(run)}` : runTitle(run));
const causeOf = (run) => data.causes[run.cause];

function outcome(run) {
  if (!run.finished) {
    return [
      element("p", {}, `This run has no result. Its status is: ${run.verdict}.`),
      run.error && element("p", {}, "It crashed with ", element("code", {}, run.error), ". Its folder has the rest in traceback.txt."),
    ];
  }
  const loss = run.loss === null ? "not finite" : run.loss.toFixed(3);
  const when = run.step === null ? "" : ` at step ${run.step}`;
  const cure = (text) => (/^\S+=/.test(text) ? element("code", {}, text) : text);
  const signs = run.evidence.map((item) => element("li", {},
    element("strong", {}, data.causes[item.cause]), `. First sign: ${item.text}.`));
  const isUnexplained = !run.evidence.some((item) => item.isBlamed) && (run.cause || run.verdict !== "stable");
  return [
    element("p", {}, element("strong", {}, run.verdict), `${when}: ${run.reason}. Final loss: ${loss}.`),
    run.risk && element("p", {}, element("strong", {}, "At risk"), `: ${run.risk}.`),
    run.notes.map((note) => element("p", {}, `Note: ${note}.`)),
    signs.length > 0 && element("ol", {}, signs),
    isUnexplained && element("p", {}, `Diagnosis: ${causeOf(run)}.`),
    run.next && element("p", { className: "next" }, element("strong", {}, "Try: "), cure(run.next.change), ". ",
      element("strong", {}, "Test it: "), element("code", {}, run.next.command)),
  ];
}

function missingLogs(run) {
  if (run.inTable) return "This run has no logs: it is a row of a table.";
  if (!run.trace) return `This run has no logs${run.finished ? ": they are missing from its folder" : ""}.`;
  if (!run.trace.loss_steps.length) return "This run has no log of its training loss.";
  return isProbed(run) || hasEachStep(run) ? "" : "This run has no attention logs: its probes were off, or their file is missing.";
}

function cureTrials({ title, conclusion, table: rows, notes, winner, reference }) {
  // A remedy's overrides and purpose come first here, since only the first columns wrap.
  const turned = rows.map((cells, row) => [row ? element("code", {}, cells.at(-1)) : cells.at(-1), cells.at(-2), ...cells.slice(0, -2)]);
  if (winner !== null) turned[winner + 1][1] = [element("strong", {}, "Best: "), turned[winner + 1][1]];
  const compared = reference && runs.get(reference);
  return element("div", { className: "cures" },
    element("p", {}, element("strong", {}, `${title}. `), conclusion),
    rows.length > 0 && element("details", { open: true }, element("summary", {}, `${rows.length - 1} trial(s)`), table(turned, "", 2)),
    notes.map((note) => quiet(note)),
    compared && quiet("The run to compare with: ", link(address(compared), runTitle(compared))));
}

function story(run) {
  return element("div", {},
    quiet([run.panel.title, run.name].filter(Boolean).join(" · ")),
    outcome(run),
    [run.collapsed, run.active, missingLogs(run)].filter(Boolean).map((text) => element("p", {}, text)),
    run.cures.map(cureTrials));
}

function neighbours(run) {
  const line = (label, others, name, href = address) => others.length > 0 && element("div", {}, label,
    joined(others.slice(0, MAX_LINES).map((other) => link(href(other), `${name(other)} (${verdictOf(other)})`))));
  const here = run.panel.runs.filter((other) => other.lr === run.lr && other !== run);
  const rivals = here.filter((other) => other.curve !== run.curve && other.seed === run.seed);
  const best = run.curve.runs.filter((other) => other !== run && other.seed === run.seed && other.lr === run.curve.bestLr);
  return element("div", {},
    line("Other seeds: ", here.filter((other) => other.curve === run.curve), (other) => `seed ${other.seed}`),
    line("See it beside: ", [...best, ...rivals], (other) => (other.curve === run.curve ? `its best LR, ${other.lr}` : shortened(other.curve.name, 60)), (other) => address(run, other)));
}

function offerComparisons(run, chosen) {
  // The order must not depend on the choice, or the arrow keys would go back and forth.
  const all = new Set([...run.panel.runs, ...runs.values()]);
  const choices = [...all].filter((other, index) => other !== run && (index < MAX_CHOICES || other === chosen));
  const option = (other) => element("option", { value: other.id, selected: other === chosen },
    `${shortened(titleBeside(other, run), 80)}: ${verdictOf(other)}`);
  const groups = [...new Set(pick(choices, "panel"))].map((panel) =>
    element("optgroup", { label: shortened(panel.title, 80) || "Runs" }, choices.filter((other) => other.panel === panel).map(option)));
  byId("compare").replaceChildren(element("option", { value: "" }, "no other run"), ...groups);
  byId("compare").onchange = ({ target }) => {
    location[keys.hasStepped ? "replace" : "assign"](address(run, runs.get(target.value)));
    keys.hasStepped = keys.areInUse;
  };
}

// Each arrow key changes the choice, but the whole walk down the list is one comparison.
const keys = { areInUse: false, hasStepped: false };
byId("compare").onkeydown = () => { keys.areInUse = true; };
byId("compare").onblur = byId("compare").onpointerdown = () => { keys.areInUse = keys.hasStepped = false; };

// A line at each verdict's step and, for a run alone, at each sign's onset.
function stepMarks(lines) {
  const marks = lines.flatMap(([run, look]) => [
    ...(run.step === null ? [] : [{ step: run.step, text: run.verdict, colour: look.colour, dash: "solid" }]),
    ...(lines.length > 1 ? [] : run.evidence.map(({ step }) => ({ step, text: "first sign", colour: "#595959", dash: "dot" }))),
  ]);
  return {
    shapes: marks.map(({ step, colour, dash }) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: colour, dash, width: 1 },
    })),
    annotations: marks.map(({ step, text, colour }, index) => ({
      x: step, yref: "paper", y: 1, yshift: LABEL_HEIGHT * index, yanchor: "bottom",
      text: plain(text), showarrow: false, font: { color: colour, size: 12 },
    })),
  };
}

// A loss that explodes leaves the plot, rather than flatten the rest.
function lossAxis(traces) {
  const all = traces.flatMap((trace) => [...trace.loss_mean, ...trace.loss_max]).filter((loss) => loss !== null);
  const start = Math.min(...traces.map((trace) => trace.loss_mean[0] ?? Infinity));
  const peak = Math.max(...all);
  if (!(start > 0 && peak > 5 * start)) return axis("training loss (nats)");
  return axis(`training loss (nats)<br>cut off: it reaches ${peak.toPrecision(2)}`, { range: [Math.min(0, ...all), 2 * start] });
}

function runPlots(shown) {
  const letter = (run) => (shown.length > 1 ? `${"AB"[shown.indexOf(run)]}: ` : "");
  const lines = shown.filter((run) => run.trace).map((run) => {
    const isSecondOfAColour = run !== shown[0] && run.curve.colour === shown[0].curve.colour;
    const spare = run.curve.colour === "#000000" ? "#999999" : "#000000";
    return [run, { name: letter(run) + titleBeside(run, shown.find((other) => other !== run)), colour: isSecondOfAColour ? spare : run.curve.colour, dash: "solid" }];
  });
  if (!lines.length) return [];
  const losses = ([{ trace }, look]) => [
    { ...lineLook(look), mode: "lines", x: trace.loss_steps, y: trace.loss_max, name: "highest", line: { color: `${look.colour}55`, width: 1 } },
    { ...lineLook(look), mode: "lines", x: trace.loss_steps, y: trace.loss_mean },
  ];
  const probed = lines.filter(([run]) => isProbed(run) || hasEachStep(run));
  const mapped = pick(lines, 0).filter((run) => headsOf(run).steps.length);
  const routed = pick(lines, 0).filter((run) => run.expertLoad);
  const maps = (key) => element("div", { className: "row" }, mapped.map((run) => headMap(run, key, letter(run))));
  return [
    shown.length > 1 && legend(pick(lines, 1)),
    plot(() => [lines.flatMap(losses), { xaxis: axis("step"), yaxis: lossAxis(pick(pick(lines, 0), "trace")), ...stepMarks(lines) }], "short training-loss"),
    probed.length > 0 && [attentionOverTraining(() => probed, stepMarks(probed)), eachStepKey(shown), Object.keys(HEAD_MAPS).map(maps)],
    mapped.length > 0 && element("p", { className: "quiet caption" }, "L1 H0 is head 0 of layer 1. Darker heads are nearer to collapse."),
    routed.length > 0 && figure(
      element("div", { className: "row" }, routed.map((run) => expertMap(run, letter(run)))),
      quiet("L1 E0 is expert 0 of layer 1. Its colour compares its share of the layer's tokens with an even share.")),
    scalarPlots(lines),
  ];
}

function followAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  const [run, other] = ["run", "vs"].map((key) => runs.get(wanted.get(key)));
  const dialog = byId("run");
  const focused = dialog.contains(document.activeElement) && document.activeElement;
  for (const node of dialog.querySelectorAll(".plot")) Plotly.purge(node);
  for (const id of ["diagnosis", "siblings", "other", "run-plots"]) byId(id).replaceChildren();
  if (!wanted.has("run")) return dialog.close();

  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  byId("compare").closest("p").hidden = !run;
  byId("run-title").textContent = run ? (other ? "A: " : "") + titleBeside(run, other) : `This report has no run named ${wanted.get("run")}.`;
  if (!run) return;
  byId("diagnosis").append(story(run));
  byId("siblings").append(neighbours(run));
  offerComparisons(run, other);
  if (other) byId("other").append(element("h2", {}, `B: ${titleBeside(other, run)}`), story(other));
  byId("run-plots").append(element("section", {}, runPlots(other ? [run, other] : [run])));
  drawAll(dialog);
  // The link that led here has been rebuilt.
  if (focused && !focused.isConnected) {
    ([...dialog.querySelectorAll("a")].find((each) => each.href === focused.href) ?? byId("run-title")).focus();
  }
}

addEventListener("hashchange", followAddress);
byId("run").addEventListener("close", ({ target }) => {
  // Unlike setting the hash, this does not scroll the page.
  if (!target.open && location.hash.startsWith("#run=")) history.pushState(null, "", "#");
});
