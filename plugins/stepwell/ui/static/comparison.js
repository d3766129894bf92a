import { choose, compared } from "./choice.js";
import { byId, element, list } from "./dom.js";
import { optionsOf } from "./names.js";

const MOST = 5;
let shownId = null;

const swatch = (id) => element("i", `swatch run-${compared().indexOf(id) + 1}`);

export function showCompared(id, runs, names) {
  shownId = id;
  const others = compared();
  const free = runs.filter((run) => run.id !== id && !others.includes(run.id) && !run.rank);
  list(byId("compare"), [["Compare with…", ""], ...optionsOf(free, names)], (option) => new Option(...option));
  byId("compare").hidden = !free.length || others.length >= MOST;
  byId("curves").classList.toggle("several", others.length > 0);
  const entries = others.length ? [id, ...others].map((each) => [each, names.get(each) ?? "A run that is gone"]) : [];
  list(byId("legend"), entries, ([each, name]) => {
    const entry = element("li", "", swatch(each), element("span", "", name));
    if (each === id) return entry;
    const remove = element("button", "", "×");
    remove.setAttribute("aria-label", `Stop comparing with ${name}`);
    remove.addEventListener("click", () => choose(shownId, compared().filter((other) => other !== each)));
    entry.append(remove);
    return entry;
  });
}

export function showSettings({ runs, values }, id, names) {
  byId("differences").hidden = runs.length < 2;
  const rows = Object.entries(values).map(([name, each]) => [name, ...each.map((value) => String(value ?? "–"))]);
  list(byId("settings-head"), [runs.map((run) => [run, names.get(run), compared().indexOf(run)])], (columns) => {
    const cells = columns.map(([run, name]) => element("th", "", swatch(run), name ?? ""));
    return element("tr", "", element("th", "", "Setting"), ...cells);
  });
  list(byId("settings"), rows.length ? rows : [["None differ"]], ([name, ...cells]) =>
    element("tr", "", element("th", "", name), ...cells.map((cell) => element("td", "", cell))),
  );
}

byId("compare").addEventListener("change", (event) => {
  if (event.target.value) choose(shownId, [...compared(), event.target.value]);
  event.target.value = "";
});
