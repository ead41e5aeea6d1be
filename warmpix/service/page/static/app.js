const PREVIEW_SIDE = 256;
const MOST_CARDS = 100; // finished ones
const MOST_ATTEMPTS = 4;
const CHART_SECONDS = 60;

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const count = (number) => Math.round(number).toLocaleString("en");
const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${Math.round(number) === 1 ? one : many}`;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Requests. The key is kept in memory only.

let key = "";
let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    byId("login-note").textContent = key
      ? "That key was refused."
      : "It is the server's WARMPIX_API_KEY.";
    byId("login").onclose = () => {
      key = byId("key").value.trim().replace(/[^!-~]/g, "?");
      byId("key").value = "";
      asking = null;
      resolve();
    };
    byId("login").showModal();
  });
  return asking;
}

// Resolves to the response and its milliseconds, or throws the problem's detail.
async function request(url, options = {}) {
  for (;;) {
    const sent = key;
    const headers = sent ? { Authorization: `Bearer ${sent}` } : {};
    const start = performance.now();
    const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch(() => {
      const or = options.body ? ", or the file cannot be read" : "";
      throw new Error(`The service cannot be reached${or}.`);
    });
    if (response.ok) return [response, performance.now() - start];
    if (response.status !== 401) {
      const problem = await response.json().catch(() => ({}));
      const detail = problem.detail ?? `The service answered ${response.status}.`;
      throw new Error(detail, { cause: problem.code });
    }
    if (key === sent) await askForKey();
  }
}

// Images

// One request, so that the page adds no hits of its own to the statistics. The answer is raw:
// making a PNG would take longer than the decode that is being timed.
async function decode(file) {
  const post = (query) => request(`v1/decode?format=raw${query}`, { method: "POST", body: file });
  try {
    return await post(`&resize=${PREVIEW_SIDE}`);
  } catch (error) {
    if (error.cause !== "too_large") throw error;
    return post(""); // a thin strip may pass a limit only once it is enlarged
  }
}

const shapeOf = (response) => response.headers.get("X-Image-Shape").split(",").map(Number);

function draw(canvas, [height, width], rgb) {
  const rgba = new Uint8ClampedArray(4 * width * height).fill(255);
  rgb.forEach((sample, i) => (rgba[i + Math.floor(i / 3)] = sample));
  Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(new ImageData(rgba, width), 0, 0);
}

// HEAD counts no hit. It fails if the image was not stored.
async function dimensionsOf(imageKey) {
  try {
    const [response] = await request(`v1/images/${imageKey}`, { method: "HEAD" });
    const [height, width] = shapeOf(response);
    return `${width} × ${height}`;
  } catch {
    return "not kept in the cache";
  }
}

function addAttempt(card, headers, milliseconds) {
  const attempt = copyOf("attempt");
  const [badge, decoder, time] = attempt.children;
  badge.textContent = headers.get("X-Cache");
  badge.classList.add(badge.textContent === "HIT" ? "hit" : "miss");
  decoder.textContent = headers.get("X-Decoder");
  time.textContent = `${milliseconds.toFixed(1)} ms`;
  time.title = "The round trip: upload, decode or look up, and resize";
  const attempts = card.querySelector(".attempts");
  attempts.append(attempt);
  if (attempts.children.length > MOST_ATTEMPTS) attempts.children[1].remove();
}

async function show(card, file) {
  const [image, failure] = card.querySelector(".picture").children;
  try {
    const [response, milliseconds] = await decode(file);
    const preview = new Uint8Array(await response.arrayBuffer());
    const dimensions = await dimensionsOf(response.headers.get("X-Image-Key"));
    draw(image, shapeOf(response), preview);
    card.querySelector(".facts").textContent = `${size(file.size)} · ${dimensions}`;
    addAttempt(card, response.headers, milliseconds);
    failure.textContent = "";
  } catch (error) {
    failure.textContent = error.message;
  }
  failure.hidden = !failure.textContent;
  image.hidden = !failure.hidden;
  card.ariaBusy = "false";
  const finished = [...document.querySelectorAll('.card[aria-busy="false"]')];
  for (const old of finished.slice(MOST_CARDS)) old.remove();
}

let queue = Promise.resolve(); // one at a time, so that no file's time includes another's

function addFiles(files) {
  const cards = [...files].map((file) => {
    const card = copyOf("card");
    const name = card.querySelector(".name");
    name.textContent = name.title = file.name;
    card.querySelector(".facts").textContent = size(file.size);
    const send = () => {
      card.ariaBusy = "true";
      queue = queue.then(() => show(card, file));
    };
    card.querySelector("button").onclick = send;
    send();
    return card;
  });
  byId("cards").prepend(...cards);
}

byId("pick").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = ""; // or picking the same file again would do nothing
};
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  addFiles(event.dataTransfer.files);
};

// Statistics

const rates = [];
let earlier = null;

function showShare(figure, bar, part, whole) {
  const percent = whole ? (100 * part) / whole : 0;
  const text = percent > 0 && percent < 0.1 ? "<0.1" : percent.toFixed(1);
  byId(figure).textContent = whole ? `${text}%` : "–";
  byId(bar).style.width = `${percent}%`;
}

function showRates({ hits, misses }) {
  const now = { hits, misses, seconds: performance.now() / 1000 };
  const rate = (name) =>
    earlier ? Math.max(0, now[name] - earlier[name]) / (now.seconds - earlier.seconds) : 0;
  const latest = { hits: rate("hits"), misses: rate("misses") };
  earlier = now;
  if (rates.push(latest) > CHART_SECONDS) rates.shift();
  byId("hits-now").textContent = `■ ${counted(latest.hits, "hit")}/s`;
  byId("misses-now").textContent = `■ ${counted(latest.misses, "miss", "misses")}/s`;
  const top = Math.max(1, ...rates.map((r) => r.hits + r.misses));
  const bars = (height) =>
    rates.map((r, i) => `M${CHART_SECONDS - rates.length + i} 1v${-height(r) / top}h.8V1z`).join("");
  byId("chart-misses").setAttribute("d", bars((r) => r.hits + r.misses));
  byId("chart-hits").setAttribute("d", bars((r) => r.hits));
}

function showStats(stats) {
  const { hits, misses, used_bytes: used, capacity_bytes: capacity } = stats;
  byId("status").textContent =
    `device ${stats.device} · decoder ${stats.decoder} · policy ${stats.cache_policy}`;
  showShare("occupancy", "filled", used, capacity);
  byId("bytes").textContent =
    `${size(used)} of ${size(capacity)} · ${counted(stats.entries, "image")}`;
  showShare("hit-rate", "hit-share", hits, hits + misses);
  byId("lookups").textContent = [
    counted(hits, "hit"),
    counted(misses, "miss", "misses"),
    counted(stats.evictions, "eviction"),
  ].join(" · ");
  showRates(stats);
}

async function watch() {
  try {
    const [response] = await request("v1/stats");
    showStats(await response.json());
    byId("status").className = "";
  } catch (error) {
    byId("status").textContent = error.message;
    byId("status").className = "error";
  }
  setTimeout(watch, 1000);
}

watch();
