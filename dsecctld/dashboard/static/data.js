// Asks the controller, with the key that the login left.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const STORED = "dsec-key";
const TIMEOUT_MS = 30_000;
// By how much the controller's clock is ahead of this one.
let skewS = 0;

export function takeKey() {
  const meta = document.querySelector("meta[name=key]");
  if (meta.content) localStorage.setItem(STORED, meta.content);
  meta.remove();
  history.replaceState(null, "", `./${location.hash}`);
}

export const forgetKey = () => localStorage.removeItem(STORED);
export const now = () => Date.now() / 1000 + skewS;

export async function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((one) => [name, one]));
  const response = await fetch(`data/${path}?${new URLSearchParams(pairs)}`, {
    headers: { Authorization: `Bearer ${localStorage.getItem(STORED) ?? ""}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const ahead = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  skewS = Math.abs(ahead) > 5 ? ahead : 0;
  const body = await response.json();
  if (!response.ok) throw new Refusal(response.status, body.message);
  return body;
}
