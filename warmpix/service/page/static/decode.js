// Has the service decode a file, and waits while the service is full or away.

import { awaitAnswer, showWait } from "./activity.js";
import { request } from "./request.js";

const MOST_TRIES = 3; // of a file that fails on a ready service, and so may itself be the cause
const OUTAGES = [undefined, 502, 503, 504]; // as statuses

// In milliseconds
const PAUSE = 250;
const LONGEST_PAUSE = 2000;
const TIMEOUT = 15000;
const timeoutFor = (file) => 60000 + file.size / 32; // an upload may be as slow as 32 kB a second

const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(() => true, () => false);
const shapeIn = (headers) => headers.get("X-Image-Shape").split(",").map(Number);

async function pause(milliseconds, signal) {
  signal.throwIfAborted();
  await new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    signal.onabort = resolve;
  });
  signal.throwIfAborted();
}

async function awaitReadiness(signal) {
  for (let delay = PAUSE; ; delay = Math.min(2 * delay, LONGEST_PAUSE)) {
    await pause(delay, signal);
    try {
      for (const probe of ["v1/stats", "readyz"]) await request(probe, { timeout: TIMEOUT, signal });
      return;
    } catch (error) {
      if (!OUTAGES.includes(error.status)) return; // a proxy may keep /readyz to itself
      showWait(error.message);
    }
  }
}

async function post(url, file, signal) {
  for (let tries = 1; ; ) {
    try {
      const options = { method: "POST", body: file, timeout: timeoutFor(file), signal };
      return await awaitAnswer(request(url, options));
    } catch (error) {
      signal.throwIfAborted();
      // fetch fails in the same way whether the file or the service is at fault.
      if (!error.status && !(await isReadable(file))) {
        throw new Error("The browser cannot read this file. If it has changed, drop it again.");
      }
      if (error.status === 429) {
        showWait("The service is full.");
        await pause(Math.max(PAUSE, 1000 * error.retryAfter), signal);
      } else if (OUTAGES.includes(error.status) && tries++ < MOST_TRIES) {
        showWait(error.message);
        await awaitReadiness(signal);
      } else {
        throw error;
      }
    }
  }
}

// Counts as one hit or one miss, as any client's request would. The answer is raw: making a PNG
// would take longer than the decode that is being timed.
export async function decode(file, parameters, signal) {
  const query = new URLSearchParams({ format: "raw", ...parameters });
  const { headers, body, milliseconds } = await post(`v1/decode?${query}`, file, signal);
  return {
    key: headers.get("X-Image-Key"),
    hit: headers.get("X-Cache") === "HIT",
    decoder: headers.get("X-Decoder"),
    milliseconds,
    array: { body, shape: shapeIn(headers), dtype: headers.get("X-Image-Dtype") },
  };
}

// Resolves to the image's `shape` in the cache, or to a `remark` on why there is none. It counts no hit.
export async function lookUp(key, signal) {
  try {
    const options = { method: "HEAD", timeout: TIMEOUT, signal };
    return { shape: shapeIn((await awaitAnswer(request(`v1/images/${key}`, options))).headers) };
  } catch (error) {
    if (error.status === 404) return { remark: "not kept in the cache" };
    return { remark: `Could not check whether it is cached. ${error.message}` };
  }
}
