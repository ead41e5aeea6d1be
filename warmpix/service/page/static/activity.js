// Says what holds up the file whose turn it is, and lets the user skip that file.

import { byId, setText } from "./dom.js";
import { isAskingForKey } from "./request.js";

const LATE = 3; // seconds

let name = "";
let silence = 0; // seconds for which a request has had no answer

export const isStuck = () => silence >= LATE;

function show(text) {
  setText("wait-reason", text);
  byId("wait").hidden = !text;
}

export const showWait = (reason) => show(`${reason} ${name} is sent again as soon as it can be.`);

// Resolves as `answer` does, and says meanwhile if it is late.
export async function awaitAnswer(answer) {
  const timer = setInterval(() => {
    silence = isAskingForKey() ? 0 : silence + 1;
    if (isStuck()) show(`${name} has had no answer for ${silence} s.`);
  }, 1000);
  try {
    return await answer;
  } finally {
    clearInterval(timer);
    silence = 0;
  }
}

// Runs `send`, with a signal that the Skip button aborts.
export async function takeTurn(fileName, send) {
  const skip = new AbortController();
  name = fileName;
  byId("skip").onclick = () => skip.abort(new Error("Skipped."));
  try {
    await send(skip.signal);
  } finally {
    show("");
  }
}
