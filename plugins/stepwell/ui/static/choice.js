// The run that is shown, and those that it is compared with, are kept in the address so that a reload keeps them.

const parts = () => location.hash.slice(1).split("+");
export const chosen = () => parts()[0];
export const compared = () => parts().slice(1);

export function choose(id, others = compared()) {
  history.replaceState(null, "", `#${[id, ...others.filter((other) => other !== id)].join("+")}`);
  window.dispatchEvent(new Event("hashchange"));
}
