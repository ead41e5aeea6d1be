// What became of each file: totals, every failure, and cards for the latest images.

import { takeTurn } from "./activity.js";
import { Card } from "./card.js";
import { decode, lookUp } from "./decode.js";
import { byId, copyOf } from "./dom.js";
import { count, counted } from "./format.js";
import { chosen } from "./options.js";

const MOST_CARDS = 100;
const FIRST_FAILURES = 4; // style.css hides the rest

const items = new Map(); // by name, so a file that comes again takes its own place
const withCards = new Set(); // items, oldest first
const passedOver = new Set(); // names
const totals = { waiting: 0, decoded: 0, failed: 0 }; // files, by their latest state
let queue = Promise.resolve(); // one at a time, so that no file's time includes another's

function showTotals() {
  const { waiting, decoded, failed } = totals;
  const parts = [`${count(decoded)} decoded`, `${count(failed)} failed`];
  if (waiting) parts.push(`${count(waiting)} waiting`);
  byId("totals").textContent = `${counted(waiting + decoded + failed, "file")}: ${parts.join(" · ")}`;
  const notes = [];
  if (decoded > MOST_CARDS) notes.push(`The latest ${MOST_CARDS} images are shown.`);
  if (passedOver.size) {
    notes.push(`Passed over ${count(passedOver.size)} in folders: hidden, or not named as images.`);
  }
  byId("totals-note").textContent = notes.join(" ");
  const [more, listed] = [byId("more-failures"), byId("failures").childElementCount];
  more.hidden = listed <= FIRST_FAILURES;
  more.textContent =
    more.ariaExpanded === "true" ? "Show fewer" : `Show all ${count(listed)} failures`;
  byId("apply").disabled = !withCards.size;
  byId("results").hidden = false;
}

byId("more-failures").onclick = ({ target }) => {
  target.ariaExpanded = String(byId("failures").classList.toggle("all"));
  showTotals();
};

// One file. It has a card once it has been decoded, and is among the failures if its last try failed.
class Item {
  file = null;
  #state = null;
  #card = null;
  #failure = null;
  #sends = 0; // a turn acts only while it is the latest

  constructor(name) {
    this.name = name;
  }

  send() {
    const number = ++this.#sends;
    const isLatest = () => number === this.#sends;
    const options = chosen();
    this.#become("waiting");
    queue = queue.then(async () => {
      if (!isLatest()) return;
      try {
        await takeTurn(this.name, (signal) => this.#decode(options, signal, isLatest));
        if (isLatest()) this.#become("decoded");
      } catch (error) {
        if (isLatest()) this.fail(error.message);
      }
    });
  }

  fail(reason) {
    this.#sends += 1;
    this.#failure ??= this.#list(copyOf("failure"), "failures");
    this.#failure.querySelector(".error").textContent = reason;
    this.#failure.querySelector("button").hidden = !this.file;
    this.#card?.showError(reason);
    this.#become("failed");
  }

  remove() {
    this.#sends += 1;
    this.removeCard();
    this.#failure?.remove();
    this.#become(null);
  }

  removeCard() {
    this.#card?.element.remove();
    this.#card = null;
    withCards.delete(this);
  }

  async #decode(options, signal, isLatest) {
    const { file } = this;
    const answer = await decode(file, options.parameters, signal);
    const cached = await lookUp(answer.key, signal);
    if (!isLatest()) return;
    this.#show(answer, options).showFacts(file, cached);
    if (options.showHit && !answer.hit && cached.shape) {
      const again = await decode(file, options.parameters, signal);
      if (isLatest()) this.#show(again, options);
    }
  }

  #show(answer, options) {
    this.#failure?.remove();
    this.#failure = null;
    if (!this.#card) {
      this.#card = new Card();
      this.#list(this.#card.element, "cards");
      if (withCards.add(this).size > MOST_CARDS) withCards.values().next().value.removeCard();
    }
    this.#card.showError("");
    this.#card.addAnswer(answer, options);
    return this.#card;
  }

  // Puts a view of this file at the top of a list.
  #list(view, list) {
    view.querySelector(".name").textContent = this.name;
    view.querySelector("button").onclick = () => this.#state === "waiting" || this.send();
    byId(list).prepend(view);
    return view;
  }

  #become(state) {
    if (this.#state) totals[this.#state] -= 1;
    if ((this.#state = state)) totals[state] += 1;
    for (const view of [this.#card?.element, this.#failure]) {
      if (view) view.ariaBusy = String(state === "waiting");
    }
    showTotals();
  }
}

// The files of one drop, or of one use of the file picker.
export class Selection {
  #names = new Set();

  add(name, file) {
    Object.assign(this.#itemFor(name), { file }).send();
  }

  refuse(name, reason) {
    const item = Object.assign(this.#itemFor(name), { file: null });
    item.removeCard();
    item.fail(reason);
  }

  passOver(name) {
    this.#names.add(name);
    passedOver.add(name);
    showTotals();
  }

  // Forgets what an earlier drop found in this folder, and this one did not.
  forgetOthersIn(folder) {
    const isGone = (name) => `${name}/`.startsWith(`${folder}/`) && !this.#names.has(name);
    for (const name of [...passedOver].filter(isGone)) passedOver.delete(name);
    for (const name of [...items.keys()].filter(isGone)) {
      items.get(name).remove();
      items.delete(name);
    }
    showTotals();
  }

  // Files of one name that come together are different files, and are numbered.
  #itemFor(given) {
    let name = given;
    for (let number = 2; this.#names.has(name); number++) name = `${given} (${number})`;
    this.#names.add(name);
    if (!items.has(name)) items.set(name, new Item(name));
    return items.get(name);
  }
}

export function sendShownAgain() {
  for (const item of [...withCards].reverse()) item.send();
}
