import { byId, element, list, write } from "./dom.js";
import { count, duration, lastParts, moment, number, rankName } from "./format.js";
import { commandOf } from "./names.js";

const LIBRARY = /\/(site-packages|dist-packages|lib\/python[\d.]+)\//;
const of = (limit) => (typeof limit === "number" && limit > 0 ? `of ${count(limit)}` : "");
const orDash = (value, show) => (value === null || value === undefined ? "–" : show(value));

export function showFigures(run) {
  const fitting = run.fn === "fit";
  const running = run.status === "running";
  const texts = {
    module: run.module ?? `Process ${run.pid}`,
    about: [run.fn, rankName(run), run.folder, commandOf(run), `PID ${run.pid}`].filter(Boolean).join("  ·  "),
    epoch: orDash(run.epoch, count),
    epochs: of(run.max_epochs),
    batch: orDash(run.batches_done, count),
    batches: of(run.batches),
    "global-step": orDash(run.global_step, count),
    steps: of(run.max_steps),
    "pace-title": fitting ? "Steps a second" : "Batches a second",
    pace: running ? orDash(run.steps_per_second, (pace) => number(pace, 3)) : "–",
    rates: (run.learning_rates ?? []).map((rate) => number(rate, 3)).join(", ") || "–",
    age: run.module ? duration(run.age) : "–",
    left: orDash(running || run.status === "paused" ? run.seconds_left : null, (left) => duration(Math.ceil(left))),
    started: moment(run.started_at),
  };
  for (const [id, text] of Object.entries(texts)) write(byId(id), text);
  byId("rates").title = texts.rates;
  const watched = run.machines.length > 0;
  const [training, live] = [fitting && watched, !run.ended];
  const wanted = { epoch: training, batch: watched, "global-step": fitting || !watched, rates: training };
  for (const [id, show] of Object.entries({ ...wanted, pace: live, left: live, started: !live })) {
    byId(id).closest("div").hidden = !show;
  }
  byId("progress").style.width = `${100 * (run.progress ?? 0)}%`;
}

export function showShares({ samples, places }) {
  byId("time").hidden = !samples;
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

export function showStack(run) {
  const raised = run.ending?.stack?.length > 0;
  const stack = raised ? run.ending.stack : (run.stack ?? []);
  byId("thread").hidden = !stack.length;
  write(byId("stack-kind"), raised ? "Traceback" : `Training thread${run.ended ? ", as last seen" : ""}`);
  const frames = [...stack].reverse().filter((frame, at) => at === 0 || !frame.internal || byId("all-frames").checked);
  list(byId("stack"), frames, (frame) => {
    const cells = [frame.function, `${lastParts(frame.file, 2)}:${frame.line}`, frame.code ?? ""];
    const kind = frame.internal || LIBRARY.test(frame.file) ? "library" : "";
    const row = element("li", kind, ...cells.map((x) => element("code", "", x)));
    row.title = `${frame.file}:${frame.line}\n${frame.code ?? ""}`;
    return row;
  });
}

export function showEvents(run, marks) {
  // The record has the first rank's commands, and what else is marked on the curves.
  const words = ({ kind, step, time, text }) => `${moment(time)}  ·  step ${count(step)}  ·  ${kind}${text && ": "}${text}`;
  const events = run.recorded && !run.rank ? marks.map((mark) => [words(mark), mark.kind]) : [];
  if (!events.length) events.push(...(run.changes ?? []).map((change) => [String(change), "command"]));
  byId("changed").hidden = !events.length;
  list(byId("changes"), events.reverse(), ([text, kind]) => {
    const row = element("li", "", text);
    row.dataset.kind = kind;
    return row;
  });
}
