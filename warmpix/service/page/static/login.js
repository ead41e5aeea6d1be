// The dialog that asks for the API key.

import { element } from "./dom.js";

const note = element("p", { id: "login-note", role: "alert" });
const input = element("input", {
  type: "password",
  ariaLabel: "API key",
  autocomplete: "off",
  required: true,
  pattern: " *[!-~]+ *",
  title: "Printable ASCII with no spaces",
});
const heading = element("h2", {}, "This service needs its API key");
const button = element("button", {}, "Unlock");
const form = element("form", { method: "dialog" }, heading, note, input, button);
const dialog = element("dialog", { id: "login", className: "panel" }, form);
document.body.append(dialog);

dialog.onclose = () => form.onsubmit && dialog.showModal(); // Escape: nothing works without a key

// Resolves to what was typed. `refused` counts the wrong keys so far.
export function askForKey(refused) {
  const notes = ["It is the server's WARMPIX_API_KEY.", "That key was refused."];
  note.textContent = notes[refused] ?? `That key was refused too (${refused} tries).`;
  note.className = refused ? "small error" : "small";
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(input.value.trim());
      form.onsubmit = null;
      form.reset();
      dialog.close();
    };
  });
}
