// What the host has drawn for each image: a chain of ops, each from one image of bytes to another.
// plan.py fills these in.

constexpr u32 OP_THREADS = 512;
constexpr u32 MAX_BLUR_REACH = 127;

// What each reads of an Op, where that is more than values[0] as a factor or a level.
enum Kind {
  BRIGHTNESS,
  CONTRAST,
  POSTERIZE,
  SOLARIZE,
  SOLARIZE_ADD,
  AUTOCONTRAST,
  EQUALIZE,
  SATURATION,
  HUE,          // what is added to the byte
  SHARPNESS,
  FLIP,         // mode: the axis
  CROP,         // top and left; mode: a Padding; fill
  WARP_PIXELS,  // the matrix from output to source; mode: a Sampling; fill
  BLUR,         // exp(-1 / (2 sigma^2)), and the reach down and across
  PILLOW_BLUR,  // sigma, and each box's reach and weight
};

enum Padding { CONSTANT, EDGE, REFLECT, SYMMETRIC };
enum Sampling { NEAREST, BILINEAR, BICUBIC };

struct Op {
  i32 kind, mode;
  i32 size[2];  // of the result; zeros if it stays
  i64 fill;     // a pixel
  double values[6];
};

struct Chain {
  i64 source, target;
  i64 other;  // results go here and to the target by turns
  i64 spare;  // for what an op keeps between its passes
  i64 size[2];
  i64 first_op, ops;
};

struct Rgb {
  i32 of[3];
};

struct Image {
  u8* bytes;
  u32 height, width;

  DEVICE Rgb at(u32 index) const {
    const u8* pixel = bytes + 3ull * index;
    return {pixel[0], pixel[1], pixel[2]};
  }
  DEVICE Rgb at(u32 y, u32 x) const { return at(y * width + x); }

  // Sets each pixel to `make(y, x)`. Called by a whole thread block.
  template <class Make>
  DEVICE void paint(Make make) const {
    for (u32 index = threadIdx.x; index < height * width; index += OP_THREADS)
      put(index, make(index / width, index % width));
  }
  DEVICE void put(u32 index, Rgb value) const {
    u8* pixel = bytes + 3ull * index;
    pixel[0] = value.of[0], pixel[1] = value.of[1], pixel[2] = value.of[2];
  }
};

template <class Level>
DEVICE Rgb each_channel(Level level) { return {(i32)level(0), (i32)level(1), (i32)level(2)}; }

DEVICE Rgb fill_of(const Op& op) {
  return each_channel([&](u32 c) { return op.fill >> 8 * c & 0xff; });
}

// The place that stands in for one outside an axis, as in NumPy's pad.
DEVICE i32 padded(i32 at, i32 length, i32 mode) {
  if ((u32)at < (u32)length) return at;
  if (mode == EDGE || length == 1) return clamp(at, 0, length - 1);
  const i32 period = 2 * length - 2 * (mode == REFLECT), phase = (at % period + period) % period;
  return phase < length ? phase : period - phase - (mode == SYMMETRIC);
}
