// What became of each file: totals, every failure, and cards for the latest images.

import { byId, copyOf } from "./dom.js";
import { count, counted, size } from "./format.js";
import { decode } from "./preview.js";

const MOST_CARDS = 100;
const MOST_ATTEMPTS = 4;

const totals = { waiting: 0, decoded: 0, failed: 0 }; // files, by their latest state
let passedOver = 0;
let queue = Promise.resolve(); // one at a time, so that no file's time includes another's

function showTotals() {
  const { waiting, decoded, failed } = totals;
  const parts = [`${count(decoded)} decoded`, `${count(failed)} failed`];
  if (waiting) parts.push(`${count(waiting)} waiting`);
  byId("totals").textContent = `${counted(waiting + decoded + failed, "file")}: ${parts.join(" · ")}`;
  const notes = [];
  if (decoded > MOST_CARDS) notes.push(`The latest ${MOST_CARDS} images are shown.`);
  if (passedOver) {
    notes.push(`Passed over ${count(passedOver)} in folders: hidden, or not named as images.`);
  }
  byId("totals-note").textContent = notes.join(" ");
  byId("results").hidden = false;
}

function addAttempt(card, { hit, decoder, milliseconds }) {
  const attempt = copyOf("attempt");
  const [badge, decoderName, time] = attempt.children;
  badge.textContent = hit ? "HIT" : "MISS";
  badge.classList.add(hit ? "hit" : "miss");
  decoderName.textContent = decoder;
  time.textContent = `${milliseconds.toFixed(1)} ms`;
  const attempts = card.querySelector(".attempts");
  attempts.append(attempt);
  if (attempts.children.length > MOST_ATTEMPTS) attempts.children[1].remove();
}

// One file. It is shown as a card or as a failure, and not at all before its first answer.
class Item {
  #state = null;
  #view = null;

  constructor(name, file) {
    Object.assign(this, { name, file });
  }

  send() {
    if (this.#state === "waiting") return;
    this.#become("waiting");
    queue = queue.then(() =>
      decode(this.file)
        .then((image) => this.#show(image))
        .catch((error) => this.fail(error.message)),
    );
  }

  fail(reason) {
    this.#viewAs("failure", byId("failures")).querySelector(".error").textContent = reason;
    this.#become("failed");
  }

  #show(image) {
    const cards = byId("cards");
    const card = this.#viewAs("card", cards);
    const { width, height } = image.preview;
    const canvas = Object.assign(card.querySelector("canvas"), { width, height });
    canvas.getContext("2d").putImageData(image.preview, 0, 0);
    const facts = [size(this.file.size), image.size && `${image.size.width} × ${image.size.height}`];
    card.querySelector(".facts").textContent = [...facts, image.remark].filter(Boolean).join(" · ");
    addAttempt(card, image);
    cards.children[MOST_CARDS]?.remove();
    this.#become("decoded");
  }

  // Keeps its place if it is in `list` already, and otherwise goes first.
  #viewAs(template, list) {
    if (this.#view?.parentElement === list) return this.#view;
    this.#view?.remove();
    this.#view = copyOf(template);
    this.#view.querySelector(".name").textContent = this.name;
    const again = this.#view.querySelector("button");
    again.hidden = !this.file;
    again.onclick = () => this.send();
    list.prepend(this.#view);
    return this.#view;
  }

  #become(state) {
    if (this.#state) totals[this.#state] -= 1;
    totals[(this.#state = state)] += 1;
    if (this.#view) this.#view.ariaBusy = String(state === "waiting");
    showTotals();
  }
}

export const add = (name, file) => new Item(name, file).send();
export const refuse = (name, reason) => new Item(name, null).fail(reason);

export function passOver() {
  passedOver += 1;
  showTotals();
}
