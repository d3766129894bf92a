import { byId, element, write } from "./dom.js";
import { count, duration } from "./format.js";

const STATES = ["ready", "started", "processed", "completed"];
// A pass can be far shorter than the time between snapshots, so a row glows this long after its counter moved.
const GLOW_MS = 700;

let rows = new Map();

function makeRow(path) {
  const name = element("th", "", path.at(-1));
  name.scope = "row";
  name.title = path.join(" › ");
  name.style.setProperty("--depth", path.length - 1);
  const lights = STATES.map(() => element("i"));
  const [word, passes, seconds] = [element("span", "word"), element("td"), element("td")];
  const node = element("tr", "", name, element("td", "", element("span", "lights", ...lights), word), passes, seconds);
  return { node, lights, word, passes, seconds, movedAt: -Infinity };
}

export function showMachines(run) {
  byId("machines-column").hidden = !run.machines.length;
  const now = performance.now();
  const innermost = run.machines.findLast((machine) => machine.open);
  const moved = new Map();
  const next = new Map();
  for (const machine of run.machines) {
    const key = JSON.stringify([run.id, machine.path]);
    const row = rows.get(key) ?? makeRow(machine.path);
    next.set(key, row);
    // A machine with several rows has one counter. It moved in this row only if the row above it was at work.
    const inUse = moved.get(String(machine.path.slice(0, -1))) ?? true;
    if (inUse && row.completed < machine.total.completed) row.movedAt = now;
    row.completed = machine.total.completed;
    const busy = now - row.movedAt < GLOW_MS;
    moved.set(String(machine.path), busy || machine.open);

    const stuck = machine === innermost && run.status === "stuck";
    const classes = { open: machine.open, busy: busy && !machine.open, innermost: machine === innermost, stuck };
    row.node.className = [machine.state, ...Object.keys(classes).filter((name) => classes[name])].join(" ");
    const reached = STATES.indexOf(machine.reached ?? machine.state);
    row.lights.forEach((light, at) => light.classList.toggle("on", at <= reached));
    write(row.word, machine.state);
    write(row.passes, count(machine.total.completed));
    row.passes.title = `In the whole run: ${STATES.map((state) => `${machine.total[state]} ${state}`).join(", ")}`;
    write(row.seconds, machine.open ? duration(machine.seconds) : "");
  }
  if (String([...rows.keys()]) !== String([...next.keys()])) {
    byId("machines").replaceChildren(...[...next.values()].map((row) => row.node));
  }
  rows = next;
  write(byId("handler"), run.handler ?? "none");
}
