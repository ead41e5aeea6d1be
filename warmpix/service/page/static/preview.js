// Has the service decode a file, and makes a preview that is never larger than the image.

import { request } from "./request.js";

const LONGEST_SIDE = 512;

// The service's `resize` enlarges as readily as it shrinks, so the file's size is needed first.
// Asking the service would count as a second lookup, so the browser reads it from the header.
// Resolves to the shorter side to ask for, or to null for all the pixels: the image is small, or
// in a format that the browser does not know.
async function sideToAskFor(file) {
  const image = new Image();
  await new Promise((resolve) => {
    image.onload = image.onerror = resolve;
    image.src = URL.createObjectURL(file);
  });
  URL.revokeObjectURL(image.src);
  const sides = [image.naturalWidth, image.naturalHeight];
  const [shorter, longer] = [Math.min(...sides), Math.max(...sides)];
  const side = Math.max(1, Math.floor((shorter * LONGEST_SIDE) / longer));
  return side < shorter ? side : null;
}

// The answer is raw: making a PNG would take longer than the decode that is being timed.
async function post(file, side) {
  try {
    const resize = side ? `&resize=${side}` : "";
    return await request(`v1/decode?format=raw${resize}`, { method: "POST", body: file });
  } catch (error) {
    // fetch fails in the same way whether the file or the service is at fault.
    if (!error.status && !(await isReadable(file))) {
      throw new Error("The browser cannot read this file. If it has changed, drop it again.");
    }
    throw error;
  }
}

const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(() => true, () => false);

function sizeIn(headers) {
  const [height, width] = headers.get("X-Image-Shape").split(",").map(Number);
  return { width, height };
}

// Takes every pixel, or evenly spaced ones if there are too many.
function previewOf(rgb, { width, height }) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const preview = new ImageData(...[width, height].map((side) => Math.max(1, Math.round(side * scale))));
  preview.data.fill(255);
  for (let y = 0, to = 0; y < preview.height; y++) {
    const row = Math.floor(((y + 0.5) * height) / preview.height) * width;
    for (let x = 0; x < preview.width; x++, to += 4) {
      const from = 3 * (row + Math.floor(((x + 0.5) * width) / preview.width));
      for (let channel = 0; channel < 3; channel++) preview.data[to + channel] = rgb[from + channel];
    }
  }
  return preview;
}

// The size in the cache, or a remark on why there is none. HEAD counts no hit.
async function lookUp(key) {
  try {
    return { size: sizeIn((await request(`v1/images/${key}`, { method: "HEAD" })).headers) };
  } catch (error) {
    if (error.status === 404) return { remark: "not kept in the cache" };
    return { remark: `Could not check whether it is cached. ${error.message}` };
  }
}

// Counts as one hit or one miss, as any client's request would. `size` and `remark` may be absent.
export async function decode(file) {
  const side = await sideToAskFor(file);
  const { headers, body, milliseconds } = await post(file, side);
  return {
    preview: previewOf(new Uint8Array(body), sizeIn(headers)),
    hit: headers.get("X-Cache") === "HIT",
    decoder: headers.get("X-Decoder"),
    milliseconds,
    size: side ? undefined : sizeIn(headers),
    ...(await lookUp(headers.get("X-Image-Key"))),
  };
}
