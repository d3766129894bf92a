import { LABELS, lastParts, moment, rankName } from "./format.js";

export function commandOf(run) {
  const [program, ...options] = run.command ?? [run.script];
  return program && [lastParts(program, 1), ...options].join(" ");
}

// A name for each run by its id, with as much detail as it takes to tell them apart.
export function namesOf(runs) {
  // A record's calls are known only once it has been opened, and choosing a run must not rename it.
  const call = (run) => (run.ended && run.folder ? null : run.fn);
  const plain = (run) => [run.module ?? `Process ${run.pid}`, run.folder ?? commandOf(run), call(run), rankName(run)];
  const details = [plain, (run) => [moment(run.started_at)], (run) => [run.id]];
  const names = new Map(runs.map((run) => [run.id, ""]));
  for (const detail of details) {
    const uses = new Map();
    for (const name of names.values()) uses.set(name, (uses.get(name) ?? 0) + 1);
    for (const run of runs) {
      const name = names.get(run.id);
      if (!name || uses.get(name) > 1) names.set(run.id, [name, ...detail(run)].filter(Boolean).join(" · "));
    }
  }
  return names;
}

export function optionsOf(runs, names) {
  return runs.map((run) => [names.get(run.id) + (run.ended ? ` · ${LABELS[run.status].toLowerCase()}` : ""), run.id]);
}
