// Hits and misses over the last minute. The x axis is the clock, so a time without answers shows.

import { byId } from "./dom.js";
import { count, counted } from "./format.js";

const SECONDS = 60;

let spans = []; // {from, to} in seconds, with `rates` unless the service did not answer
let earlier = null; // the counters that the next rates are measured from
let coveredUntil = null;

// Unlike performance.now(), this goes on while the computer sleeps.
const now = () => Date.now() / 1000;

function addSpan(rates) {
  const to = now();
  const last = spans.at(-1);
  if (!rates && last && !last.rates && last.to === coveredUntil) last.to = to;
  else spans.push({ from: coveredUntil ?? to, to, rates });
  coveredUntil = to;
}

// The first of 1, 2, 5, 10, 20... that is at least `rate`.
function roundedUp(rate) {
  const unit = 10 ** Math.floor(Math.log10(rate));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= rate);
}

function draw(latest) {
  const start = now() - SECONDS;
  spans = spans.filter(({ from, to }) => to > start && from <= to && to <= start + SECONDS + 1);
  const measured = spans.filter(({ rates }) => rates);
  const outages = spans.filter(({ rates }) => !rates);
  const top = roundedUp(Math.max(1, ...measured.map(({ rates }) => rates.hits + rates.misses)));
  const bars = (id, some, height) => {
    const bar = ({ from, to, rates }) =>
      `M${Math.max(0, from - start)} 1v${-height(rates)}H${to - start}V1z`;
    byId(id).setAttribute("d", some.map(bar).join(""));
  };
  bars("chart-misses", measured, ({ hits, misses }) => (hits + misses) / top);
  bars("chart-hits", measured, ({ hits }) => hits / top);
  bars("chart-outages", outages, () => 1);
  byId("chart-top").textContent = `${count(top)}/s`;
  byId("hits-now").textContent = `■ ${latest ? counted(latest.hits, "hit") : "– hits"}/s`;
  byId("misses-now").textContent =
    `■ ${latest ? counted(latest.misses, "miss", "misses") : "– misses"}/s`;
  byId("outages").hidden = !outages.length;
}

export function addCounters({ hits, misses }) {
  const seconds = now() - coveredUntil;
  const restarted = earlier && (hits < earlier.hits || misses < earlier.misses);
  let rates = null;
  if (earlier && !restarted && seconds > 0) {
    rates = { hits: (hits - earlier.hits) / seconds, misses: (misses - earlier.misses) / seconds };
    addSpan(rates);
  } else if (!earlier && coveredUntil !== null) {
    addSpan(null); // the end of an outage
  }
  earlier = { hits, misses };
  coveredUntil = now();
  draw(rates);
}

// Marks the time since the last call of either function.
export function addOutage() {
  earlier = null;
  addSpan(null);
  draw(null);
}
