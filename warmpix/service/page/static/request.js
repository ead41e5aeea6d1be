// Requests to the service. The key is kept in memory only.

import { askForKey } from "./login.js";

let key = "";
let keysTyped = 0; // so that one typed twice counts as two
let refused = 0;
let asking = null;

export const currentKey = () => key;
export const isAskingForKey = () => asking !== null;

// `status` is absent if no answer came. `retryAfter` is in seconds.
export class RequestError extends Error {
  constructor(message, status, retryAfter = 0) {
    super(message);
    Object.assign(this, { status, retryAfter });
  }
}

function replaceKey() {
  asking ??= askForKey(key ? ++refused : 0).then((typed) => {
    key = typed;
    keysTyped += 1;
    asking = null;
  });
  return asking;
}

// One exchange, with its whole body. `milliseconds` is the time until the headers came.
async function exchange(url, { timeout, signal, ...options }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const stop = new AbortController();
  const timer = timeout && setTimeout(() => stop.abort(), timeout);
  const either = AbortSignal.any([stop.signal, signal].filter(Boolean));
  const start = performance.now();
  try {
    const response = await fetch(url, { ...options, headers, cache: "no-store", signal: either });
    const milliseconds = performance.now() - start;
    const body = await response.arrayBuffer();
    return { status: response.status, headers: response.headers, body, milliseconds };
  } catch {
    signal?.throwIfAborted();
    const what = stop.signal.aborted ? "does not answer" : "cannot be reached";
    throw new RequestError(`The service ${what}.`);
  } finally {
    clearTimeout(timer);
  }
}

function parsed(body) {
  try {
    return JSON.parse(new TextDecoder().decode(body));
  } catch {
    return null;
  }
}

// Takes fetch's options, and `timeout` in milliseconds. Asks for the key until it is right.
export async function request(url, options = {}) {
  for (;;) {
    const sentWith = keysTyped;
    const answer = await exchange(url, options);
    if (answer.status === 401) {
      if (keysTyped === sentWith) await replaceKey();
      continue;
    }
    if (keysTyped === sentWith) refused = 0;
    if (answer.status < 300) return answer;
    const detail = parsed(answer.body)?.detail ?? `The service answered ${answer.status}.`;
    throw new RequestError(detail, answer.status, Number(answer.headers.get("Retry-After")) || 0);
  }
}

export async function requestJson(url, options) {
  const { body, status } = await request(url, options);
  const value = parsed(body);
  if (value === null) throw new RequestError("The answer is not from a warmpix service.", status);
  return value;
}
