import { byId, element, list, write } from "./dom.js";
import { count, duration, lastParts, number, rankName } from "./format.js";

const LIBRARY = /\/(site-packages|dist-packages|lib\/python[\d.]+)\//;
const of = (limit) => (typeof limit === "number" && limit > 0 ? `of ${count(limit)}` : "");
const orDash = (value, show) => (value === null || value === undefined ? "–" : show(value));

export function showFigures(run) {
  const fitting = run.fn === "fit";
  const [program, ...options] = run.command ?? [];
  const command = program && [lastParts(program, 1), ...options].join(" ");
  const texts = {
    module: run.module ?? `Process ${run.pid}`,
    about: [run.fn, rankName(run), `PID ${run.pid}`, command].filter(Boolean).join("  ·  "),
    epoch: orDash(run.epoch, count),
    epochs: fitting ? of(run.max_epochs) : "",
    batch: orDash(run.batches_done, count),
    batches: fitting ? of(run.batches_per_epoch) : "",
    "global-step": orDash(run.global_step, count),
    steps: fitting ? of(run.max_steps) : "",
    pace: run.status === "running" ? orDash(run.steps_per_second, (pace) => number(pace, 3)) : "–",
    rates: (run.learning_rates ?? []).map((rate) => number(rate, 3)).join(", ") || "–",
    age: run.module ? duration(run.age) : "–",
  };
  for (const [id, text] of Object.entries(texts)) write(byId(id), text);
  byId("rates").title = texts.rates;

  const withinEpoch = run.batches_per_epoch ? (run.batches_done / run.batches_per_epoch) % 1 : 0;
  const byEpochs = run.max_epochs > 0 ? (run.epoch + withinEpoch) / run.max_epochs : 0;
  const bySteps = run.max_steps > 0 ? run.global_step / run.max_steps : 0;
  byId("progress").style.width = `${fitting ? 100 * Math.min(1, Math.max(byEpochs, bySteps)) : 0}%`;
}

export function showShares({ samples, places }) {
  write(byId("samples"), `sampled from the latest ${count(samples)} snapshots`);
  list(byId("shares"), places, ({ machine, stage, handler, share }) => {
    const detail = [stage && `in ${stage}`, handler].filter(Boolean).join(" · ");
    const name = element("span", "", element("code", "", machine), element("small", "", detail));
    name.title = `${machine} ${detail}`;
    const fill = element("i");
    fill.style.width = `${100 * share}%`;
    const percent = share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
    return element("li", "", name, element("span", "bar", fill), element("span", "", percent));
  });
}

export function showStack(stack) {
  const frames = [...stack].reverse().filter((frame, at) => at === 0 || !frame.internal || byId("all-frames").checked);
  list(byId("stack"), frames, (frame) => {
    const cells = [frame.function, `${lastParts(frame.file, 2)}:${frame.line}`, frame.code ?? ""];
    const kind = frame.internal || LIBRARY.test(frame.file) ? "library" : "";
    const row = element("li", kind, ...cells.map((x) => element("code", "", x)));
    row.title = `${frame.file}:${frame.line}\n${frame.code ?? ""}`;
    return row;
  });
}

export function showChanges(changes) {
  byId("changed").hidden = !changes.length;
  list(byId("changes"), changes.slice(-10).reverse(), (change) => element("li", "", String(change)));
}
