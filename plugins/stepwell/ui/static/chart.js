import { element, shape, write } from "./dom.js";
import { count, number } from "./format.js";

const [HEIGHT, TOP, BOTTOM, RIGHT] = [148, 10, 20, 5];
// About the width of a digit on an axis.
const DIGIT = 6.2;
const isNumber = ([, value]) => typeof value === "number";

function ticks(low, high, most, least = 0) {
  const rough = (high - low) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough));
  const first = Math.ceil(low / step);
  const values = Array.from({ length: most + 1 }, (_, at) => (first + at) * step);
  return values.filter((value) => value <= high);
}

// The fewest digits with which each label is its tick's value, however close together the ticks are.
function digitsFor(values) {
  const near = Math.abs(values[1] - values[0]) / 100;
  let digits = 4;
  while (digits < 16 && values.some((value) => Math.abs(Number(number(value, digits)) - value) > near)) digits++;
  return digits;
}

function nearest(points, step) {
  const distances = points.map(([at]) => Math.abs(at - step));
  return distances.indexOf(Math.min(...distances));
}

export class Chart {
  constructor(name, kind) {
    this.chosen = null;
    [this.values, this.where] = [element("span", "values"), element("small")];
    [this.plot, this.marker] = [shape("g", {}), shape("g", {})];
    const label = `${name}, by step. The arrow keys move along the curve.`;
    this.svg = shape("svg", { tabindex: 0, role: "slider", "aria-label": label }, this.plot, this.marker);
    const caption = element("figcaption", "", element("code", "", name), this.values);
    this.node = element("figure", kind, caption, this.svg, this.where);
    this.svg.addEventListener("pointermove", (event) => {
      const step = this.stepAt(event.clientX - this.svg.getBoundingClientRect().left);
      const points = this.lines.flatMap((line) => line.points);
      if (points.length) this.choose(points[nearest(points, step)][0]);
    });
    for (const type of ["pointerleave", "blur"]) this.svg.addEventListener(type, () => this.choose(null));
    this.svg.addEventListener("keydown", (event) => this.press(event));
  }

  press(event) {
    const steps = [...new Set(this.lines.flatMap((line) => line.points.map(([step]) => step)))].sort((a, b) => a - b);
    const now = this.chosen ?? steps.at(-1);
    const [ArrowLeft, ArrowRight] = [steps.findLast((step) => step < now), steps.find((step) => step > now)];
    const to = { ArrowLeft: ArrowLeft ?? now, ArrowRight: ArrowRight ?? now, Home: steps[0], End: steps.at(-1) };
    if (to[event.key] === undefined) return;
    event.preventDefault();
    this.choose(to[event.key]);
  }

  // The point of a line that is read out: its last, or the nearest to the chosen step if the line gets that far.
  pointOf({ points, latest }, step) {
    if (!points.length) return [null, latest];
    if (step === null) return points.at(-1);
    return step < points[0][0] || step > points.at(-1)[0] ? [null, "–"] : points[nearest(points, step)];
  }

  choose(step) {
    this.chosen = step;
    const points = this.lines.map((line) => this.pointOf(line, step));
    const texts = points.map(([, value]) => number(value, this.digits));
    const tone = (at) => `run-${this.lines[at].run}${["NaN", "∞", "-∞"].includes(texts[at]) ? " bad" : ""}`;
    this.values.replaceChildren(...texts.map((text, at) => element("b", tone(at), text)));
    write(this.where, step === null ? "" : `step ${count(step)}`);
    this.svg.setAttribute("aria-valuetext", `${texts.join(", ")} at step ${step ?? points[0][0] ?? "unknown"}`);
    const cursor = step === null ? [] : [shape("path", { class: "cursor", d: this.upright(step) })];
    const dots = points.flatMap((point, at) => {
      if (point[0] === null || !isNumber(point)) return [];
      return shape("circle", { class: `dot ${tone(at)}`, cx: this.x(point[0]), cy: this.y(point[1]), r: 3.5 });
    });
    this.marker.replaceChildren(...cursor, ...dots);
  }

  upright(step) {
    return `M${this.x(step)} ${TOP}V${HEIGHT - BOTTOM}`;
  }

  draw(lines, marks, first, last) {
    // A mark that is replaced under the pointer loses its tooltip.
    const key = JSON.stringify([lines, marks, first, last, this.svg.clientWidth]);
    if (key === this.key) return;
    Object.assign(this, { key, lines });
    const values = lines.flatMap((line) => line.points.filter(isNumber).map(([, value]) => value));
    let [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
    const margin = (high - low > Math.abs(high) * 1e-12 && high * 0.06 - low * 0.06) || Math.abs(high) * 0.5 || 1;
    [low, high] = [low >= 0 && low < 4 * margin ? 0 : low - margin, high + margin];
    const levels = values.length ? ticks(low, high, 4) : [];
    this.digits = digitsFor(levels);
    const labels = levels.map((value) => number(value, this.digits));
    const left = 8 + DIGIT * Math.max(5, ...labels.map((text) => text.length));
    const right = this.svg.clientWidth - RIGHT;
    this.x = (step) => left + ((step - first) / (last - first)) * (right - left);
    this.stepAt = (x) => first + ((x - left) / (right - left)) * (last - first);
    this.y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);

    const parts = [];
    const label = (x, y, anchor, text) => parts.push(shape("text", { x, y, "text-anchor": anchor }, text));
    levels.forEach((value, at) => {
      const y = Math.round(this.y(value)) + 0.5;
      parts.push(shape("path", { class: "grid", d: `M${left} ${y}H${right}` }));
      label(left - 6, y + 3, "end", labels[at]);
    });
    const width = DIGIT * count(last).length;
    for (const step of ticks(first, last, Math.max(1, Math.min(5, Math.floor((right - left) / (1.7 * width)))), 1)) {
      label(this.x(step), HEIGHT - 4, this.x(step) > right - width / 2 ? "end" : "middle", count(step));
    }
    const flags = marks.filter(({ step }) => step >= first && step <= last).map((mark) => this.flag(mark));
    this.plot.replaceChildren(...parts, ...flags, ...lines.toReversed().flatMap((line) => this.strokes(line)));
    this.choose(this.chosen);
  }

  flag({ kind, step, text }) {
    const title = shape("title", {}, `${kind} at step ${count(step)}${text && ": "}${text}`);
    const d = `${this.upright(step)}M${this.x(step) - 4} ${TOP - 7}h8l-4 7z`;
    return shape("path", { class: "mark", "data-kind": kind, d }, title);
  }

  strokes({ points, stairs, run }) {
    const parts = [];
    let line = "";
    points.forEach((point, at) => {
      const x = this.x(point[0]);
      if (!isNumber(point)) {
        const width = Math.max(2, this.x((points[at + 1] ?? point)[0]) - x);
        parts.push(shape("rect", { class: `gap run-${run}`, x, y: TOP, width, height: HEIGHT - TOP - BOTTOM }));
        return;
      }
      const y = this.y(point[1]);
      if (at === 0 || !isNumber(points[at - 1])) line += `M${x} ${y}h0`;
      else line += stairs ? `H${x}V${y}` : `L${x} ${y}`;
    });
    return [...parts, shape("path", { class: `curve run-${run}`, d: line })];
  }
}
