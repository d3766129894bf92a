export const LABELS = {
  connecting: "Connecting", running: "Running", pausing: "Pausing", paused: "Paused", stuck: "Stuck?",
  stopping: "Stopping", silent: "No answer", unreachable: "Running elsewhere", offline: "Unknown",
  finished: "Finished", stopped: "Stopped", failed: "Failed", killed: "Killed", ended: "Ended",
};

export const rankName = (run) => typeof run.rank === "number" && `rank ${run.rank}`;

export const count = (value) => value.toLocaleString("en-US");

export function number(value, digits = 4) {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return value.toExponential(Math.max(digits - 2, 1)).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** digits ? value.toFixed(0) : String(Number(value.toPrecision(digits)));
}

export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.floor(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

export function moment(seconds) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hour12: false };
  return new Date(1000 * seconds).toLocaleString("en-US", parts);
}

export const lastParts = (path, parts) => path.split("/").slice(-parts).join("/");
