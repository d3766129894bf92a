import { Refusal, get } from "./api.js";
import { showControls } from "./controls.js";
import { showCurves } from "./curves.js";
import { byId, list, write } from "./dom.js";
import { LABELS, count, duration, rankName } from "./format.js";
import { showMachines } from "./machines.js";
import { showChanges, showFigures, showShares, showStack } from "./panels.js";
import { showRanks } from "./ranks.js";

const [POLL_MS, CURVES_MS, RETRY_MS] = [120, 600, 1000];

// The choice of run is kept in the address, so that a reload keeps it.
const chosen = () => location.hash.slice(1);
let shown = null;
let curvesAt = -Infinity;

function notify(status, title = "", text = "", exception = "") {
  byId("notice").hidden = !title;
  byId("notice").dataset.status = status;
  write(byId("notice-title"), title);
  write(byId("notice-text"), text);
  write(byId("exception"), exception);
  byId("exception").hidden = !exception;
}

function noticeOf(run, job) {
  const seen = run.module ? ` Below is how it was last seen, at step ${count(run.global_step)}.` : "";
  switch (run.status) {
    case "stuck": {
      if (job?.differs.ranks.length && !job.differs.ranks.includes(run.rank)) {
        return ["The job may be stuck.", `${job.differs.reason} Choose a rank below to see its stack.`];
      }
      const place = run.active.at(-1) + (run.handler ? `, in the handler ${run.handler},` : "");
      const text = `Nothing has moved in ${place} for ${duration(run.stuck_seconds)}. The stack below shows the line.`;
      return ["The run may be stuck.", text];
    }
    case "silent":
      return ["The run doesn't answer.", `Silent for ${duration(run.silent_seconds)}.${seen} ${run.problem}`];
    case "ended":
      return ["The run has ended.", `${seen} Its own output says how it ended.`];
    case "failed":
      return ["The run has failed.", seen, run.exception];
    default:
      return [];
  }
}

function showStatus(run) {
  const reachable = !run.ended && !["connecting", "silent", "failed", "offline"].includes(run.status);
  byId("status").dataset.status = run.status;
  write(byId("status"), LABELS[run.status]);
  document.title = `${LABELS[run.status]} · ${run.module ?? run.pid} · Stepwell`;
  byId("run").classList.toggle("past", !reachable && run.status !== "failed");
  showControls(run, reachable);
  showFigures(run);
}

function showPicker(runs, id) {
  const name = (run) =>
    [run.module, run.fn, rankName(run), `PID ${run.pid}`, run.ended && "ended"].filter(Boolean).join(" · ");
  const twin = (run) => runs.some((other) => other !== run && name(other) === name(run));
  const options = runs.map((run) => [name(run) + (twin(run) ? ` · ${run.id}` : ""), run.id]);
  list(byId("picker"), options, (option) => new Option(...option));
  if (byId("picker").value !== id) byId("picker").value = id;
  byId("picking").hidden = !runs.length;
}

async function refresh() {
  const asked = chosen();
  const { runs, run, job, problem } = await get("state", asked);
  if (asked !== chosen()) return;
  if (run?.id !== shown?.id) curvesAt = -Infinity;
  shown = run;
  showPicker(runs, run?.id);
  byId("empty").hidden = Boolean(run || problem);
  byId("run").hidden = !run;
  if (problem) notify("silent", "Runs can't be listed.", problem);
  else notify(run?.status, ...(run ? noticeOf(run, job) : []));
  if (!run) return;
  if (run.id !== asked) history.replaceState(null, "", `#${run.id}`);
  showStatus(run);
  showRanks(job, run.id);
  showMachines(run);
  showShares(run.time);
  showStack(run.stack ?? []);
  showChanges(run.changes ?? []);
  if (performance.now() - curvesAt > CURVES_MS) {
    curvesAt = performance.now();
    showCurves(run.id, await get("curves", run.id));
  }
}

async function poll() {
  let wait = shown && !shown.ended ? POLL_MS : RETRY_MS / 2;
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    const advice = "Training doesn't depend on it. Run “stepwell ui” again, and open the new address.";
    notify("silent", "The page has lost its server.", error instanceof Refusal ? error.message : advice);
    byId("empty").hidden = true;
    if (shown) showStatus({ ...shown, status: "offline" });
    console.debug(error);
    wait = RETRY_MS;
  }
  setTimeout(poll, wait);
}

byId("picker").addEventListener("change", (event) => history.replaceState(null, "", `#${event.target.value}`));
poll();
