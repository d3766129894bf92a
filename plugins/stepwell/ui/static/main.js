import { Refusal, get } from "./api.js";
import { choose, chosen, compared } from "./choice.js";
import { showCompared, showSettings } from "./comparison.js";
import { showControls } from "./controls.js";
import { showCurves } from "./curves.js";
import { byId, list, write } from "./dom.js";
import { LABELS } from "./format.js";
import { showMachines } from "./machines.js";
import { namesOf, optionsOf } from "./names.js";
import { noticeOf, notify } from "./notice.js";
import { showEvents, showFigures, showShares, showStack } from "./panels.js";
import { showRanks } from "./ranks.js";

const [POLL_MS, CURVES_MS, RECORDS_MS, RETRY_MS] = [120, 600, 1500, 1000];

let shown = null;
// Whether the page moves on when the shown run gets a successor. It stays with one that was picked after its end.
let [following, picked] = [false, null];
let records = { runs: [], problems: [] };
let marks = [];
let [curvesAt, recordsAt] = [-Infinity, -Infinity];

function showStatus(run) {
  const reachable = !run.ended && !["connecting", "silent", "failed", "offline"].includes(run.status);
  byId("status").dataset.status = run.status;
  write(byId("status"), LABELS[run.status]);
  document.title = `${LABELS[run.status]} · ${run.module ?? run.pid} · Stepwell`;
  byId("run").classList.toggle("past", !reachable && run.status !== "failed");
  showControls(run, reachable);
  showFigures(run);
}

function showPicker(runs, names, id) {
  list(byId("picker"), optionsOf(runs, names), (option) => new Option(...option));
  if (byId("picker").value !== id) byId("picker").value = id;
  byId("picking").hidden = !runs.length;
  write(byId("problems"), records.problems.join(" "));
}

async function refresh() {
  if (performance.now() - recordsAt > RECORDS_MS) {
    records = await get("records");
    recordsAt = performance.now();
  }
  const asked = chosen();
  const { runs, run, job, next, problem } = await get("state", asked);
  if (asked !== chosen()) return;
  if (run?.id !== shown?.id) [curvesAt, following, marks] = [-Infinity, false, []];
  shown = run;
  following ||= Boolean(run) && (!run.ended || (!next && run.id !== picked));
  const all = [...new Map([...runs, ...records.runs, ...(run ? [run] : [])].map((each) => [each.id, each])).values()];
  const names = namesOf(all);
  showPicker(all, names, run?.id);
  byId("empty").hidden = Boolean(run || problem || asked);
  byId("run").hidden = !run;
  if (problem) notify("silent", "Runs can't be listed.", problem);
  else if (run) notify(run.status, ...noticeOf(run, job));
  else notify("silent", asked && "The run in this address is gone.", "Choose another one above.");
  if (!run) return;
  // An ended run that nobody chose stays out of the address, and so gives way to the next live one.
  if (!asked && !run.ended) choose(run.id);
  showStatus({ ...run, stopping: run.stopping || job?.ranks.some((rank) => rank.status === "stopping") });
  if (next && following) return choose(next);
  showRanks(job, run.id);
  showMachines(run);
  showShares(run.time);
  showStack(run);
  showEvents(run, marks);
  showCompared(run.id, all, names);
  if (performance.now() - curvesAt > CURVES_MS) {
    curvesAt = performance.now();
    const history = await get("curves", run.id, compared());
    if (history.loading) curvesAt = -Infinity;
    marks = history.marks;
    showCurves(run.id, history, compared());
    showSettings(history.settings, run.id, names);
  }
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    // A run may be dropped between two requests, and the next state says so.
    if (error.status !== 404) {
      const advice = "Training doesn't depend on it. Run “stepwell ui” again, and open the new address.";
      notify("silent", "The page has lost its server.", error instanceof Refusal ? error.message : advice);
      byId("empty").hidden = true;
      if (shown) showStatus({ ...shown, status: "offline" });
      console.debug(error);
    }
    return setTimeout(poll, RETRY_MS);
  }
  setTimeout(poll, shown && !shown.ended ? POLL_MS : RETRY_MS / 3);
}

window.addEventListener("hashchange", () => (curvesAt = -Infinity));
byId("picker").addEventListener("change", (event) => choose((picked = event.target.value)));
poll();
