// The controls that say how files are sent.

import { byId } from "./dom.js";
import { LONGEST_SIDE } from "./preview.js";
import { requestJson } from "./request.js";

const [resize, preset] = [byId("resize"), byId("preset")];

let presets = new Map(); // each name's transform
let areCurrent = false;

preset.onchange = () => (resize.disabled = preset.value !== "");

function chosenView() {
  if (preset.value) {
    const transform = presets.get(preset.value);
    return { label: preset.value, parameters: { preset: preset.value }, transform };
  }
  if (resize.value) return { label: `resize=${resize.value}`, parameters: { resize: resize.value } };
  return { label: "", parameters: { fit: LONGEST_SIDE } };
}

// `parameters` go into the URL, `label` names them, and `transform` is a preset's JSON.
export const chosen = () => ({ transform: {}, ...chosenView(), showHit: byId("show-hit").checked });

// For when the service may have restarted with others.
export function expirePresets() {
  areCurrent = false;
}

// Lists the service's presets, unless the list is current.
export async function loadPresets() {
  if (areCurrent) return;
  areCurrent = true;
  try {
    presets = new Map(Object.entries((await requestJson("v1/presets", { timeout: 15000 })).presets));
  } catch {
    return expirePresets(); // the status line reports an outage
  }
  const former = preset.value;
  const names = [...presets.keys()].map((name) => new Option(name, name, false, name === former));
  preset.replaceChildren(new Option(names.length ? "None" : "None: see --presets", ""), ...names);
  preset.disabled = !names.length;
  preset.onchange();
}
