import { byId, write } from "./dom.js";
import { count, duration } from "./format.js";

export function notify(status, title = "", text = "", line = "", exception = "") {
  byId("notice").hidden = !title;
  byId("notice").dataset.status = status;
  write(byId("notice-title"), title);
  for (const [id, words] of Object.entries({ "notice-text": text, "notice-line": line, exception })) {
    write(byId(id), words);
    byId(id).hidden = !words;
  }
}

// `line` is like "train.py:12 in training_step", and the stack has its code.
function withCode(line = "", stack = []) {
  const frame = stack.findLast((each) => line.endsWith(`:${each.line} in ${each.function}`));
  return frame?.code ? `${line}:  ${frame.code}` : line;
}

const sentence = (text) => (text ? `${text[0].toUpperCase()}${text.slice(1)}.` : "");

function ofEnding(run) {
  const { ending } = run;
  if (!ending) return [];
  const who = run.world_size > 1 && ["failed", "killed"].includes(ending.outcome) ? `Rank ${ending.rank}` : "The run";
  const did = { finished: "finished", stopped: "stopped", failed: "failed", killed: "was killed" }[ending.outcome];
  const samples = ending.sample_indices && `The batch held the samples ${ending.sample_indices}.`;
  const reason = ending.exception ? "" : sentence(ending.reason?.replace(/^rank \d+: /, ""));
  const text = [reason, samples].filter(Boolean).join(" ");
  return [`${who} ${did} at step ${count(ending.step)}.`, text, withCode(ending.line, ending.stack), ending.exception];
}

function ofStall(run, job) {
  const odd = job?.ranks.find((rank) => job.differs.ranks.includes(rank.rank));
  if (odd && !job.differs.ranks.includes(run.rank)) {
    return ["The job may be stuck.", `${job.differs.reason} Choose a rank below to see its stack.`, odd.line ?? ""];
  }
  const place = run.active.at(-1) + (run.handler ? `, in the handler ${run.handler},` : "");
  const text = `Nothing has moved in ${place} for ${duration(run.stuck_seconds)}.`;
  return ["The run may be stuck.", text, withCode(run.line, run.stack)];
}

export function noticeOf(run, job) {
  const seen = run.module ? ` Below is how it was last seen, at step ${count(run.global_step)}.` : "";
  switch (run.status) {
    case "stuck":
      return ofStall(run, job);
    case "stopping":
      return run.stuck_seconds ? ofStall(run, job) : [];
    case "silent":
      return ["The run doesn't answer.", `Silent for ${duration(run.silent_seconds)}.${seen} ${run.problem}`];
    case "unreachable":
      return ["This run can't be steered from here.", `It runs on ${run.host}, and only its record is shown.`];
    case "ended":
      return ["The run has ended.", `${seen} Its own output says how it ended.`];
    default:
      return ofEnding(run);
  }
}
