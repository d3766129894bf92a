import { Chart } from "./chart.js";
import { byId, write } from "./dom.js";
import { count } from "./format.js";

let charts = new Map();

function curvesOf(history) {
  const kind = (name) => (/^(val|test)/.test(name) ? "evaluation" : "training");
  const all = [
    ...history.curves.map((curve) => ({ ...curve, kind: kind(curve.name) })),
    ...history.rates.map((curve) => ({ ...curve, kind: "rate" })),
  ];
  return all.map((curve) => ({ ...curve, stairs: history.sampled }));
}

export function showCurves(runId, history, compared) {
  // For each chart its lines, of which the first is the shown run's if that has one.
  const wanted = new Map();
  for (const [at, each] of [history, ...history.others].entries()) {
    for (const curve of curvesOf(each)) {
      const key = JSON.stringify([runId, curve.kind, curve.name]);
      wanted.set(key, [...(wanted.get(key) ?? []), { ...curve, run: at && compared.indexOf(each.id) + 1 }]);
    }
  }
  if (String([...wanted.keys()]) !== String([...charts.keys()])) {
    charts = new Map([...wanted].map(([key, [line]]) => [key, charts.get(key) ?? new Chart(line.name, line.kind)]));
    byId("curves").replaceChildren(...[...charts.values()].map((chart) => chart.node));
  }
  const drawn = [...wanted.values()].flat().filter((line) => line.points.length);
  const first = Math.min(history.sampled ? history.step : 0, ...drawn.map((line) => line.points[0][0]));
  const last = Math.max(history.step, first + 1, ...drawn.map((line) => line.points.at(-1)[0]));
  for (const [key, lines] of wanted) charts.get(key).draw(lines, history.marks, first, last);

  const notes = [
    !wanted.size && !history.loading && "No metrics yet. What the module passes to self.log appears here.",
    history.sampled && history.curves.length && "This run keeps no record, so these are samples taken since this server first saw it.",
    history.left_out && `${count(history.left_out)} more metrics are not drawn.`,
    ...history.problems,
  ].filter(Boolean);
  write(byId("curves-note"), notes.join(" "));
  byId("curves-note").hidden = !notes.length;
}
