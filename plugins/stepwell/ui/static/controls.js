import { Refusal, send } from "./api.js";
import { chosen } from "./choice.js";
import { byId, write } from "./dom.js";
import { count, number } from "./format.js";

const rates = (reply) => Object.values(reply.rates).map((rate) => number(rate)).join(", ");
// What is said while a command is under way, and once the run has confirmed it.
const WORDS = {
  pause: ["Pausing", (reply) => `Paused at step ${count(reply.global_step)}.`],
  step: ["Stepping", (reply) => `Stepped, and paused at step ${count(reply.global_step)}.`],
  resume: ["Resuming", () => "Resumed."],
  stop: ["Stopping", (reply) => `Stopped at step ${count(reply.global_step)}.`],
  save: ["Saving", (reply) => `Saved ${reply.path}`],
  set: ["Setting the learning rate", (reply) => `The learning rate is now ${rates(reply)}.`],
};

const UNSAVED = "This run has auto_save off, so stopping it saves nothing. To keep its training, Save first.";

let [run, reachable] = [null, false];
let latest = 0;
const waiting = new Set();
// Requests that a run has taken and not yet carried out. Its snapshots say what becomes of them.
let standing = [];

function say(text) {
  write(byId("feedback"), text);
}

// An error stays until the next command, whatever else is said meanwhile.
function complain(text) {
  write(byId("error"), text);
}

async function perform(command, more = {}) {
  // The run in the picker, which on a slow link may not be the one that is drawn yet.
  const id = chosen();
  const key = `${id} ${command} ${more.value}`;
  if (waiting.has(key) && command !== "step") return;
  waiting.add(key);
  const [doing, done] = WORDS[command];
  const mine = ++latest;
  const tell = (text) => mine === latest && say(text);
  complain("");
  say(`${doing}…`);
  try {
    const reply = await send(id, { command, ...more });
    if (reply.done) return tell(done(reply));
    const what = reply.path ? `${doing} ${reply.path}` : doing;
    tell(`${what}: not done yet. The request stands, and the run gets to it after its batch.`);
    standing.push({ id, command, reply, tell });
  } catch (error) {
    tell("");
    if (error instanceof Refusal && error.status !== 504) return complain(`${doing} failed. ${error.message}`);
    complain(`${doing} is not confirmed. ${error instanceof Refusal ? error.message : "The server didn't answer."}`);
  } finally {
    waiting.delete(key);
  }
}

// Says what has become of a request, and returns whether that is known by now.
function settle({ id, command, reply, tell }) {
  if (id !== run.id) return false;
  const [doing, done] = WORDS[command];
  if (reply.call) {
    const result = run.calls?.[reply.call];
    if (!result && !run.ended) return false;
    const error = result ? result.error : "The run ended before it confirmed that.";
    tell(error ? "" : done({ ...reply, rates: run.learning_rates }));
    if (error) complain(`${doing} failed. ${error}`);
    return true;
  }
  const arrived = run.status === (command === "stop" ? "stopped" : "paused");
  if (!arrived && !run.ended && (command === "stop" || run.pausing || run.global_step <= reply.global_step)) return false;
  tell(arrived ? done(run) : "");
  return true;
}

const holding = () => ["paused", "pausing"].includes(run.status) || run.pausing;
// aria-disabled and not disabled, which would throw the keyboard's focus away.
const usable = (id) => byId(id).getAttribute("aria-disabled") !== "true";
const onClick = (id, action) => byId(id).addEventListener("click", (event) => usable(id) && action(event));

function arm(armed) {
  byId("stop").classList.toggle("armed", armed);
  write(byId("stop"), armed ? "Confirm stop" : "Stop");
  write(byId("warning"), armed && run.unsaved ? UNSAVED : "");
}

function enable() {
  // What Pause and Stop do depends on the run's state, so they wait until the chosen run is drawn.
  const drawn = !chosen() || run.id === chosen();
  const steerable = drawn && reachable && !run.stopping;
  const can = { pause: steerable, stop: steerable, step: steerable || !drawn, save: reachable || !drawn };
  for (const [id, on] of Object.entries({ ...can, set: !drawn || (steerable && run.fn === "fit") })) {
    byId(id).setAttribute("aria-disabled", !on);
  }
  byId("run").classList.toggle("stale", !drawn);
}

onClick("pause", () => perform(holding() ? "resume" : "pause"));
onClick("step", () => perform("step"));
onClick("save", () => perform("save"));
onClick("stop", (event) => {
  if (event.detail > 1) return; // The second half of a double click confirms nothing.
  const confirmed = byId("stop").classList.contains("armed");
  arm(!confirmed);
  if (confirmed) perform("stop");
});
byId("stop").addEventListener("blur", () => arm(false));
byId("stop").addEventListener("keydown", (event) => {
  if (event.key === "Escape") arm(false);
  if (event.repeat && event.key === "Enter") event.preventDefault();
});
byId("rate").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!usable("set")) return;
  const text = byId("lr").value.trim();
  const value = Number(text);
  if (text && Number.isFinite(value) && value >= 0) perform("set", { value });
  else complain(`“${text}” is not a learning rate. Give a number from 0 up, such as 1e-4.`);
});

window.addEventListener("hashchange", () => {
  if (!run || chosen() === run.id) return;
  latest++;
  say("");
  arm(false);
  enable();
});

export function showControls(shown, isReachable) {
  [run, reachable] = [shown, isReachable];
  standing = standing.filter((request) => !settle(request));
  enable();
  write(byId("pause"), holding() && !run.stopping ? "Resume" : "Pause");
}
