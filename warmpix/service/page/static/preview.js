// Turns an answer's array into pixels for a canvas.

export const LONGEST_SIDE = 512;

function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const magnitude = exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
  return bits >> 15 ? -magnitude : magnitude;
}

// Gives a function from an index to that value.
function readerOf(body, dtype) {
  const view = new DataView(body);
  const single = new DataView(new ArrayBuffer(4));
  return {
    uint8: (at) => view.getUint8(at),
    float16: (at) => fromHalf(view.getUint16(2 * at, true)),
    bfloat16: (at) => (single.setUint16(0, view.getUint16(2 * at, true)), single.getFloat32(0)),
    float32: (at) => view.getFloat32(4 * at, true),
    float64: (at) => view.getFloat64(8 * at, true),
  }[dtype];
}

const ofChannel = (values, channel) => [values].flat()[channel] ?? [values].flat()[0];

// Undoes the layout, channel order and normalisation of `transform`, which is a Transform's JSON.
// Takes every pixel, or evenly spaced ones if there are too many. Tiles and patches give null.
export function previewOf({ body, shape, dtype }, transform) {
  if (shape.length !== 3 || transform.patches) return null;
  const isPlanar = transform.layout === "NCHW";
  const [height, width, depth] = isPlanar ? [shape[1], shape[2], shape[0]] : shape;
  const [pixelStep, channelStep] = isPlanar ? [1, height * width] : [depth, 1];
  const range = dtype === "uint8" || transform.scaling === "none" ? 1 : 255;
  const order = depth === 1 ? [0, 0, 0] : transform.channels === "BGR" ? [2, 1, 0] : [0, 1, 2];
  const channels = order.map((channel) => ({
    start: channel * channelStep,
    gain: range * ofChannel(transform.std ?? 1, channel),
    offset: range * ofChannel(transform.mean ?? 0, channel),
  }));
  const read = readerOf(body, dtype);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const preview = new ImageData(...[width, height].map((side) => Math.max(1, Math.round(side * scale))));
  for (let y = 0, to = 0; y < preview.height; y++) {
    const row = Math.floor(((y + 0.5) * height) / preview.height) * width;
    for (let x = 0; x < preview.width; x++) {
      const from = pixelStep * (row + Math.floor(((x + 0.5) * width) / preview.width));
      for (const { start, gain, offset } of channels) {
        preview.data[to++] = read(start + from) * gain + offset;
      }
      preview.data[to++] = 255;
    }
  }
  return preview;
}
