import { Refusal, send } from "./api.js";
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

let run = null;
let latest = 0;
const waiting = new Set();
// The step at which a request was said to stand. That is no longer news once the run has moved on.
let standingAt = null;

function say(text, bad = false, stands = false) {
  standingAt = stands ? run.global_step : null;
  write(byId("feedback"), text);
  byId("feedback").className = bad ? "bad" : "";
}

async function outcome(command, more) {
  const [doing, done] = WORDS[command];
  try {
    const reply = await send(run.id, { command, ...more });
    if (reply.done) return [done(reply)];
    const what = reply.path ? `${doing} ${reply.path}` : doing;
    return [`${what}: not done yet. The request stands, and the run gets to it after its batch.`, false, true];
  } catch (error) {
    if (error instanceof Refusal && error.status !== 504) return [`${doing} failed. ${error.message}`, true];
    const reason = error instanceof Refusal ? error.message : "The server didn't answer.";
    return [`${doing} is not confirmed. ${reason}`, true];
  }
}

async function perform(command, more = {}) {
  const key = `${run.id} ${command}`;
  if (waiting.has(key)) return;
  waiting.add(key);
  const mine = ++latest;
  say(`${WORDS[command][0]}…`);
  const words = await outcome(command, more);
  waiting.delete(key);
  if (mine === latest) say(...words);
}

const holding = () => ["paused", "pausing"].includes(run.status) || run.pausing;
// aria-disabled and not disabled, which would throw the keyboard's focus away.
const usable = (id) => byId(id).getAttribute("aria-disabled") !== "true";
const onClick = (id, action) => byId(id).addEventListener("click", () => usable(id) && action());

function arm(armed) {
  byId("stop").classList.toggle("armed", armed);
  write(byId("stop"), armed ? "Confirm stop" : "Stop");
}

onClick("pause", () => perform(holding() ? "resume" : "pause"));
onClick("step", () => perform("step"));
onClick("save", () => perform("save"));
onClick("stop", () => {
  const confirmed = byId("stop").classList.contains("armed");
  arm(!confirmed);
  if (confirmed) perform("stop");
});
byId("stop").addEventListener("blur", () => arm(false));
byId("stop").addEventListener("keydown", (event) => event.key === "Escape" && arm(false));
byId("rate").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!usable("set")) return;
  const text = byId("lr").value.trim();
  const value = Number(text);
  if (text && Number.isFinite(value) && value >= 0) perform("set", { value });
  else say(`“${text}” is not a learning rate. Give a number from 0 up, such as 1e-4.`, true);
});

export function showControls(shown, reachable) {
  if (shown.id !== run?.id) {
    latest++;
    say("");
    arm(false);
  }
  run = shown;
  if (standingAt !== null && (run.global_step !== standingAt || run.ended)) say("");
  const training = reachable && run.fn === "fit";
  for (const id of ["pause", "step", "save", "stop"]) byId(id).setAttribute("aria-disabled", !reachable);
  byId("set").setAttribute("aria-disabled", !training);
  write(byId("pause"), holding() ? "Resume" : "Pause");
}
