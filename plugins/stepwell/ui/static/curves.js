import { byId, element, shape, write } from "./dom.js";
import { count, number } from "./format.js";

const [HEIGHT, TOP, BOTTOM, LEFT, RIGHT] = [148, 10, 20, 44, 5];
const isNumber = ([, value]) => typeof value === "number";

function ticks(low, high, most, least = 0) {
  const rough = (high - low) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough));
  const first = Math.ceil(low / step);
  const values = Array.from({ length: most + 1 }, (_, at) => (first + at) * step);
  return values.filter((value) => value <= high);
}

class Chart {
  constructor(name, kind) {
    Object.assign(this, { name, kind, chosen: null });
    [this.value, this.where] = [element("b"), element("small")];
    [this.plot, this.marker] = [shape("g", {}), shape("g", {})];
    const label = `${name}, by step. The arrow keys move along the curve.`;
    this.svg = shape("svg", { tabindex: 0, role: "slider", "aria-label": label }, this.plot, this.marker);
    const title = element("code", "", name);
    title.title = name;
    this.node = element("figure", kind, element("figcaption", "", title, this.where, this.value), this.svg);
    this.svg.addEventListener("pointermove", (event) => {
      const x = event.clientX - this.svg.getBoundingClientRect().left;
      this.choose(this.points[this.nearest((step) => this.x(step) - x)][0]);
    });
    for (const type of ["pointerleave", "blur"]) this.svg.addEventListener(type, () => this.choose(null));
    this.svg.addEventListener("keydown", (event) => this.press(event));
  }

  nearest(distance) {
    const distances = this.points.map(([step]) => Math.abs(distance(step)));
    return distances.indexOf(Math.min(...distances));
  }

  get index() {
    return this.chosen === null ? this.points.length - 1 : this.nearest((step) => step - this.chosen);
  }

  press(event) {
    const last = this.points.length - 1;
    const to = { ArrowLeft: this.index - 1, ArrowRight: this.index + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    this.choose(this.points[Math.max(0, Math.min(last, to))][0]);
  }

  choose(step) {
    this.chosen = step;
    const point = this.points[this.index];
    const [x, text] = [this.x(point[0]), number(point[1])];
    write(this.value, text);
    this.value.className = isNumber(point) ? "" : "bad";
    write(this.where, step === null ? "" : `step ${count(point[0])}`);
    this.svg.setAttribute("aria-valuetext", `${text} at step ${point[0]}`);
    this.marker.replaceChildren();
    if (step !== null) this.marker.append(shape("path", { class: "cursor", d: `M${x} ${TOP}V${HEIGHT - BOTTOM}` }));
    if (isNumber(point)) this.marker.append(shape("circle", { class: "dot", cx: x, cy: this.y(point[1]), r: 3.5 }));
  }

  draw(points, first, last) {
    this.points = points;
    const right = this.svg.clientWidth - RIGHT;
    const values = points.filter(isNumber).map(([, value]) => value);
    let [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
    const margin = (high - low) * 0.06 || Math.abs(high) * 0.5 || 1;
    [low, high] = [low >= 0 && low < 4 * margin ? 0 : low - margin, high + margin];
    this.x = (step) => LEFT + ((step - first) / (last - first)) * (right - LEFT);
    this.y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);

    const parts = [];
    const label = (x, y, anchor, text) => parts.push(shape("text", { x, y, "text-anchor": anchor }, text));
    for (const value of values.length ? ticks(low, high, 4) : []) {
      const y = Math.round(this.y(value)) + 0.5;
      parts.push(shape("path", { class: "grid", d: `M${LEFT} ${y}H${right}` }));
      label(LEFT - 6, y + 3, "end", number(value));
    }
    for (const step of ticks(first, last, 4, 1)) {
      label(this.x(step), HEIGHT - 4, this.x(step) > right - 20 ? "end" : "middle", count(step));
    }
    this.plot.replaceChildren(...parts, ...this.strokes(last));
    this.choose(this.chosen);
  }

  strokes(last) {
    const { points } = this;
    const parts = [];
    let line = "";
    points.forEach((point, at) => {
      const x = this.x(point[0]);
      if (!isNumber(point)) {
        const width = Math.max(2, this.x(points[at + 1]?.[0] ?? last) - x);
        parts.push(shape("rect", { class: "gap", x, y: TOP, width, height: HEIGHT - TOP - BOTTOM }));
        return;
      }
      const y = this.y(point[1]);
      if (at === 0 || !isNumber(points[at - 1])) line += `M${x} ${y}h0`;
      else line += this.kind === "rate" ? `H${x}V${y}` : `L${x} ${y}`;
      if (at === points.length - 1) parts.push(shape("path", { class: "held", d: `M${x} ${y}H${this.x(last)}` }));
    });
    return [...parts, shape("path", { class: "curve", d: line })];
  }
}

let charts = new Map();

export function showCurves(runId, history) {
  const kind = (name) => (/^(val|test)/.test(name) ? "evaluation" : "training");
  const curves = [
    ...history.curves.map((curve) => ({ ...curve, kind: kind(curve.name) })),
    ...history.rates.map((curve) => ({ ...curve, kind: "rate" })),
  ];
  const keys = curves.map((curve) => JSON.stringify([runId, curve.kind, curve.name]));
  if (String(keys) !== String([...charts.keys()])) {
    charts = new Map(keys.map((key, at) => [key, charts.get(key) ?? new Chart(curves[at].name, curves[at].kind)]));
    byId("curves").replaceChildren(...[...charts.values()].map((chart) => chart.node));
  }
  const first = Math.min(...curves.map((curve) => curve.points[0][0]));
  const last = Math.max(history.step, first + 1, ...curves.map((curve) => curve.points.at(-1)[0]));
  curves.forEach((curve, at) => charts.get(keys[at]).draw(curve.points, first, last));

  let note = history.curves.length ? "" : "No metrics yet. What the module passes to self.log appears here.";
  if (history.left_out) note = `${count(history.left_out)} more are not drawn. “stepwell inspect --json” has them all.`;
  write(byId("curves-note"), note);
  byId("curves-note").hidden = !note;
}
