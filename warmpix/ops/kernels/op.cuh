// What a pixel op is written with. It takes one image of bytes to another, in one or more passes:
//
//   OP(name, passes) { task.paint([&](u32 y, u32 x) { return ...; }); }
//
// op.py finds each such line in the files of this folder. An op's thread blocks all finish one pass
// before any begins the next. Only `spare` and the target carry anything from one to the next.

#define OP(name, passes) DEVICE void op_##name(const Task& task)

constexpr u32 OP_THREADS = 512;
constexpr u32 SPARE_OF_BLOCK = 3072;

enum Padding { CONSTANT, EDGE, REFLECT, SYMMETRIC };

struct Op {
  i32 kind, variant;
  i32 sides[2], size[2];  // of the source and of the result
  i32 modes[2];           // likewise
  i32 spare;              // bytes that it needs for each value of its result
  i32 taps;               // pixels that it reads for each of its result, if those are many
  i64 fill;               // red, green, blue and alpha
  i64 inputs[2];          // addresses of what else it reads, or zero. Only images may be unaligned.
  double values[8];
};

struct Image {
  u8* bytes;
  u32 height, width, channels;

  DEVICE u32 at(u32 index) const { return read_pixel(bytes + (u64)channels * index, channels); }
  DEVICE u32 at(u32 y, u32 x) const { return at(y * width + x); }
  DEVICE bool has(i32 y, i32 x) const { return (u32)y < height && (u32)x < width; }

  DEVICE void put(u32 index, u32 pixel) const {
#pragma unroll
    for (u32 c = 0; c < 4; ++c)
      if (c < channels) bytes[(u64)channels * index + c] = level_of(pixel, c);
  }
};

// One thread block's part in one pass of an op.
struct Task {
  const Op& op;
  Image source, target;
  // Holds what the op asks for, or SPARE_OF_BLOCK bytes for each thread block, or a word for each
  // row and column of the target.
  u8* spare;
  u32 pass, block, blocks;

  DEVICE u32 fill() const {
    return fill_of(op.fill, source.channels) | (source.channels == 2 ? level_of(op.fill, 3) << 8 : 0);
  }

  // Calls `visit(index)` for this thread's share of the target's pixels.
  template <class Visit>
  DEVICE void each_pixel(Visit visit) const {
    const u32 count = target.height * target.width;
    for (u32 index = block * OP_THREADS + threadIdx.x; index < count; index += blocks * OP_THREADS) visit(index);
  }

  // Sets each pixel of an image of the target's size to `make(y, x)`.
  template <class Make>
  DEVICE void paint(Image image, Make make) const {
    each_pixel([&](u32 index) { image.put(index, make(index / image.width, index % image.width)); });
  }
  template <class Make>
  DEVICE void paint(Make make) const { paint(target, make); }
};

template <class Number>
DEVICE i32 to_level(Number value) { return value >= 255 ? 255 : value > 0 ? (i32)value : 0; }

// The place that stands in for one outside an axis, as in NumPy's pad.
DEVICE i32 padded(i32 at, i32 length, i32 padding) {
  if ((u32)at < (u32)length) return at;
  if (padding == EDGE || length == 1) return clamp(at, 0, length - 1);
  const i32 period = 2 * length - 2 * (padding == REFLECT), phase = (at % period + period) % period;
  return phase < length ? phase : period - phase - (padding == SYMMETRIC);
}
