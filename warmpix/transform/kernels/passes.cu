// The two passes of the resize. Each gives clamp((2^21 + sum of pixel * weight) >> 22), so the
// image between them is rounded to bytes, as Pillow's is. It is kept at one word per pixel.
//
// A thread block makes a tile of 32 by 32 pixels; a thread makes four, one above the other.

constexpr u32 PASS_THREADS = 256;
constexpr u32 TILE = 32;
constexpr u32 ROWS = TILE * TILE / PASS_THREADS;

struct Sum {
  i32 r = 1 << (PRECISION - 1), g = r, b = r;

  DEVICE void add(u32 pixel, i32 weight) {
    r += (i32)__byte_perm(pixel, 0, 0x4440) * weight;
    g += (i32)__byte_perm(pixel, 0, 0x4441) * weight;
    b += (i32)__byte_perm(pixel, 0, 0x4442) * weight;
  }
  DEVICE u32 pixel() const { return pack_clamped(r >> PRECISION, g >> PRECISION, b >> PRECISION, 0); }
};

DEVICE const View& view_of_tile(const View* views, i64 count, u32 pass) {
  return views[last_starting_by(blockIdx.x, (u32)count,
                                [&](u32 i) { return (u32)views[i].starts.tiles[pass]; })];
}

// This thread's column and first row, in an output that is `width` wide.
DEVICE uint2 place_in(const View& view, u32 pass, u32 width) {
  const u32 tile = blockIdx.x - (u32)view.starts.tiles[pass], across = ceil_div(width, TILE);
  return {tile % across * TILE + threadIdx.x % TILE, tile / across * TILE + threadIdx.x / TILE * ROWS};
}

DEVICE u32 read_pixel(const u8* at, bool grey) {
  const u32 pixel = at[0] | at[1] << 8 | at[2] << 16;
  return grey ? grey_of(pixel) : pixel;
}

// Four taps are twelve bytes at any alignment, read as aligned words. Words past the image's last
// are replaced by it; their weights are zero.
template <bool GREY>
DEVICE void resample_across(const View& view, Taps taps, u32 y, u32 height, Sum (&sums)[ROWS]) {
  const u64 pitch = 3 * view.axes[1].image;
  const u32* words = (const u32*)view.source;
  const u32 last = (view.axes[0].image * pitch - 1) / 4;
  u32 at[ROWS], shift[ROWS], held[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    const u64 byte = (view.axes[0].first_used + min(y + row, height - 1)) * pitch + 3 * taps.first();
    at[row] = byte / 4, shift[row] = 8 * (byte % 4), held[row] = words[at[row]];
  }
  for (u32 tap = 0, count = taps.count(); tap < count; tap += 4) {
    const i32 w0 = taps.weight(tap), w1 = taps.weight(tap + 1);
    const i32 w2 = taps.weight(tap + 2), w3 = taps.weight(tap + 3);
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      const u32 b = words[min(at[row] + 1, last)], c = words[min(at[row] + 2, last)];
      const u32 d = words[min(at[row] + 3, last)];
      const u32 p = __funnelshift_r(held[row], b, shift[row]), q = __funnelshift_r(b, c, shift[row]);
      const u32 r = __funnelshift_r(c, d, shift[row]);
      const auto add = [&](u32 pixel, i32 weight) { sums[row].add(GREY ? grey_of(pixel) : pixel, weight); };
      add(p, w0), add(__funnelshift_r(p, q, 24), w1), add(__funnelshift_r(q, r, 16), w2), add(r >> 8, w3);
      held[row] = d, at[row] += 3;
    }
  }
}

KERNEL(PASS_THREADS) first_pass(const View* views, i64 count, const i32* weights, u32* between, i64 grey) {
  const View& view = view_of_tile(views, count, 0);
  const Axis &down = view.axes[0], &across = view.axes[1];
  const u32 width = view.down_first ? across.used : across.window;
  const u32 height = view.down_first ? down.window : down.used;
  const auto [x, y] = place_in(view, 0, width);
  if (x >= width || y >= height) return;
  weights += view.starts.weights;
  Sum sums[ROWS];
  if (!view.down_first && grey) resample_across<true>(view, Taps(weights, across, x), y, height, sums);
  else if (!view.down_first) resample_across<false>(view, Taps(weights, across, x), y, height, sums);
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    if (y + row >= height) break;
    if (view.down_first) {
      const Taps taps(weights, down, y + row);
      const u8* at = (const u8*)view.source + 3 * (taps.first() * across.image + across.first_used + x);
      for (u32 tap = 0, n = taps.count(); tap < n; ++tap, at += 3 * across.image)
        sums[row].add(read_pixel(at, grey), taps.weight(tap));
    }
    between[view.starts.between + (u64)(y + row) * width + x] = sums[row].pixel();
  }
}

KERNEL(PASS_THREADS)
second_pass(const View* views, i64 count, const i32* weights, const u32* between, const Conversion* conversion) {
  const View view = view_of_tile(views, count, 1);
  const Axis &down = view.axes[0], &across = view.axes[1];
  const auto [x, top] = place_in(view, 1, across.window);
  if (x >= across.window) return;
  weights += view.starts.weights, between += view.starts.between;
  const Format format = conversion->format;
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    const u32 y = top + row;
    if (y >= down.window) break;
    const Taps taps = view.down_first ? Taps(weights, across, x) : Taps(weights, down, y);
    const u32* at = view.down_first ? between + y * across.used + (taps.first() - across.first_used)
                                    : between + (taps.first() - down.first_used) * across.window + x;
    const u32 step = view.down_first ? 1 : across.window;
    Sum sum;
    for (u32 tap = 0, n = taps.count(); tap < n; ++tap, at += step) sum.add(*at, taps.weight(tap));
    store(view, x, y, sum.pixel(), format, conversion->values);
  }
}
