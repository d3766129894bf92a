import { choose } from "./choice.js";
import { byId, element, write } from "./dom.js";
import { LABELS, count, duration } from "./format.js";

const WAITS = { collective: "Waits in a collective", backward: "Waits or computes" };
const FIELDS = ["state", "step", "where", "line"];

// Tiles are kept and rewritten, since one that is replaced under the pointer swallows the click.
function tile(rank) {
  const link = element("a", "", element("b", "", `Rank ${rank.rank}`), element("small", "", `PID ${rank.pid}`));
  link.append(...FIELDS.map((name) => element(["where", "line"].includes(name) ? "code" : "span", name)));
  link.href = `#${rank.id}`;
  link.addEventListener("click", (event) => {
    event.preventDefault();
    choose(rank.id);
  });
  return element("li", "", link);
}

export function showRanks(job, shownId) {
  byId("job").hidden = !job;
  if (!job) return;
  const [tiles, { ranks: odd, reason }] = [byId("ranks"), job.differs];
  const key = job.ranks.map((rank) => rank.id).join();
  if (tiles.dataset.key !== key) tiles.replaceChildren(...job.ranks.map(tile));
  tiles.dataset.key = key;
  write(byId("job-size"), `· ${count(job.ranks.length)} of ${count(job.world_size)} on this machine`);
  write(byId("verdict"), reason);
  byId("verdict").classList.toggle("odd", odd.length > 0);
  job.ranks.forEach((rank, at) => {
    const link = tiles.children[at].firstChild;
    const differs = odd.includes(rank.rank);
    const texts = {
      state: (differs ? "Differs · " : "") + (WAITS[rank.waits] ?? LABELS[rank.status]),
      step: rank.where ? `step ${count(rank.global_step)} · ${duration(rank.seconds)}` : "",
      where: rank.where ?? "–",
      line: rank.line ?? "–",
    };
    for (const name of FIELDS) write(link.querySelector(`.${name}`), texts[name]);
    link.title = `${texts.where}\n${texts.line}`;
    link.dataset.status = rank.waits ? "waiting" : rank.status;
    link.classList.toggle("odd", differs);
    link.setAttribute("aria-current", rank.id === shownId);
  });
}
