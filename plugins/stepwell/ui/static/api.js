// Addresses are relative, so that each carries the token in the page's own path.

export class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

async function request(name, query, seconds, options = {}) {
  const address = `api/${name}?${new URLSearchParams(query)}`;
  const response = await fetch(address, { ...options, signal: AbortSignal.timeout(seconds * 1000) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

export const get = (name, run = "", others = []) => request(name, [["run", run], ...others.map((id) => ["with", id])], 5);

export function send(run, body) {
  const headers = { "Content-Type": "application/json" };
  return request("command", { run }, 30, { method: "POST", headers, body: JSON.stringify(body) });
}
