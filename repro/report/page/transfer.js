// Whether the best LR transfers: the verdicts, and the best LR and the edge against each axis.

const BOUND_SYMBOLS = { "at least": "triangle-up-open", "at most": "triangle-down-open" };

// A point is its value on the axis, its LR and its bound.
function lrAgainstAxis(row, { title, lines }) {
  const trace = ({ look, isCloud, points }) => {
    const own = lineLook({ ...data.transfer.looks[look], isCloud });
    const symbol = points.map(([, , bound]) => BOUND_SYMBOLS[bound] ?? own.marker.symbol);
    const size = points.map(([, , bound]) => (bound ? 13 : own.marker.size));
    return { ...own, x: pick(points, 0), y: pick(points, 1), text: pick(points, 2), marker: { ...own.marker, symbol, size, opacity: 1, line: { width: 0 } } };
  };
  // A decade at least, so that an LR that stays put looks flat.
  const logs = sortedUnique(lines.flatMap((line) => pick(line.points, 1))).map(Math.log10);
  const room = Math.max(0.1, (1 - logs.at(-1) + logs[0]) / 2);
  return plot(() => [lines.map(trace), {
    title: heading(title),
    xaxis: logAxis(row.axis, row.ticks, row.labels),
    yaxis: axis("learning rate", { type: "log", dtick: "D2", tickformat: "~g", range: [logs[0] - room, logs.at(-1) + room] }),
  }], "short");
}

function showTransfer(section) {
  const { sentences, rows, looks, key } = data.transfer;
  section.hidden = false;
  section.append(
    ...sentences.map((text) => element("p", {}, text)),
    figure(
      rows.map((row) => element("div", { className: "row" }, row.plots.map((each) => lrAgainstAxis(row, each)))),
      legend(looks),
      quiet("Here an LR is usable if its loss is near that curve's own best. A hollow triangle is at an end of the grid, and points to where the true value lies. ", key)));
}
