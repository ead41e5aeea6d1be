// Polls the service, and shows its state and statistics.

import { isStuck } from "./activity.js";
import { addCounters, addOutage } from "./chart.js";
import { byId, setText } from "./dom.js";
import { counted, percent, size } from "./format.js";
import { expirePresets, loadPresets } from "./options.js";
import { isAskingForKey, request, requestJson } from "./request.js";

// In milliseconds
const INTERVAL = 1000;
const LATE = 3000; // the page says so, and goes on waiting
const TIMEOUT = 15000; // the connection may be lost, so it asks again

let answeredAt = null;

function showStatus(text, isFault) {
  setText("status", text);
  byId("status").className = isFault ? "error" : "";
}

function showShare(figure, bar, part, whole) {
  byId(figure).textContent = whole ? percent(part, whole) : "–";
  byId(bar).style.width = `${whole ? (100 * part) / whole : 0}%`;
}

function showStats(stats) {
  const { hits, misses, used_bytes: used, capacity_bytes: capacity } = stats;
  showShare("occupancy", "filled", used, capacity);
  byId("bytes").textContent =
    `${size(used)} of ${size(capacity)} · ${counted(stats.entries, "image")}`;
  showShare("hit-rate", "hit-share", hits, hits + misses);
  byId("lookups").textContent = [
    counted(hits, "hit"),
    counted(misses, "miss", "misses"),
    counted(stats.evictions, "eviction"),
  ].join(" · ");
  addCounters(stats);
  answeredAt = new Date();
  byId("stats").classList.remove("stale");
}

function showOutage(reason) {
  const age = answeredAt ? ` The figures are from ${answeredAt.toLocaleTimeString()}.` : "";
  showStatus(reason + age, true);
  byId("stats").classList.add("stale");
  addOutage();
  expirePresets();
}

// Statistics still come after the GPU has failed, or some shards have.
async function faultOf({ shards, shards_up: up }) {
  if (shards && up < shards.length) return `Shards that answer: ${up} of ${shards.length}.`;
  try {
    await request("healthz", { timeout: TIMEOUT });
  } catch (error) {
    if (!error.status) throw error;
    if (error.status >= 500) return `The service is unhealthy: ${error.message}`;
    // Otherwise a proxy keeps the probes to itself.
  }
  return isStuck() ? "The service gives its statistics, but no answer for a file." : null;
}

export async function watch() {
  let waited = 0;
  const waiting = setInterval(() => {
    waited = isAskingForKey() ? 0 : waited + INTERVAL;
    if (isAskingForKey() && answeredAt) showOutage("The service wants another key.");
    else if (waited >= LATE) showOutage("The service does not answer.");
  }, INTERVAL);
  try {
    const stats = await requestJson("v1/stats", { timeout: TIMEOUT });
    const fault = await faultOf(stats);
    showStats(stats);
    loadPresets();
    const { device, decoder, cache_policy: policy } = stats;
    showStatus(fault ?? `device ${device} · decoder ${decoder} · policy ${policy}`, fault !== null);
  } catch (error) {
    showOutage(error.message);
  }
  clearInterval(waiting);
  setTimeout(watch, INTERVAL);
}
