// An image's card: its latest pixels, and the time of each request.

import { copyOf } from "./dom.js";
import { size } from "./format.js";
import { previewOf } from "./preview.js";

const MOST_ATTEMPTS = 4;

export class Card {
  element = copyOf("card");
  #key = null;

  #part = (selector) => this.element.querySelector(selector);

  // Takes what `decode` gave under the options that `chosen` gave.
  addAnswer({ key, hit, decoder, milliseconds, array }, { label, transform }) {
    const preview = previewOf(array, transform);
    const canvas = this.#part("canvas");
    canvas.hidden = !preview;
    this.#part(".no-preview").hidden = Boolean(preview);
    if (preview) {
      Object.assign(canvas, { width: preview.width, height: preview.height });
      canvas.getContext("2d").putImageData(preview, 0, 0);
    }

    const attempt = copyOf("attempt");
    const [badge, decoderName, time, output] = attempt.children;
    badge.textContent = hit ? "HIT" : "MISS";
    badge.classList.add(hit ? "hit" : "miss");
    decoderName.textContent = decoder;
    time.textContent = `${milliseconds.toFixed(1)} ms`;
    output.textContent = label && `${label} → ${array.dtype} [${array.shape.join(", ")}]`;
    const attempts = this.#part(".attempts");
    if (key !== this.#key) attempts.replaceChildren(); // those were another file's
    this.#key = key;
    attempts.append(attempt);
    if (attempts.children.length > MOST_ATTEMPTS) attempts.children[2].remove(); // keeps the first pair
  }

  // Takes what `lookUp` gave.
  showFacts(file, { shape, remark }) {
    const facts = [size(file.size), shape && `${shape[1]} × ${shape[0]}`, remark];
    this.#part(".facts").textContent = facts.filter(Boolean).join(" · ");
  }

  showError(reason) {
    this.#part(".error").textContent = reason;
  }
}
