// The constants and structs that the PNG decoder's stages share. layout.py reads the host's from here.

constexpr u32 PASSES = 7;               // of Adam7
constexpr u32 SPAN_CELLS = 128 * 1024;  // inflated bytes whose tokens are kept at a time
constexpr u32 UNFILTER_WARPS = 8;
constexpr u32 NO_KEY = 0xffffffff;

// Why a file is left to Pillow. The statistics give these names in lower case.
enum Status : u32 {
  ACCEPTED,
  NOT_PNG,
  ODD_CHUNK,
  CUT_SHORT,
  BAD_CHECKSUM,
  ANIMATED,
  LARGE_METADATA,
  ODD_ORIENTATION,
  TOO_LARGE,
  TOO_DEEP,  // for mode "unchanged"
  SLOW_SHAPE,
  BAD_DEFLATE,
  WRONG_SIZE,
  SLOW_TO_INFLATE,
  BAD_FILTER,
};

// The bits of a colour type.
constexpr u32 HAS_PALETTE = 1;
constexpr u32 HAS_COLOUR = 2;
constexpr u32 HAS_ALPHA = 4;

enum Mode : u32 { RGB, L, P, LA, RGBA };  // as core/images.py numbers them

// What the header pass finds. Offsets of the file's parts count from the start of the upload.
struct PngFrame {
  u32 status;
  u32 height, width;  // as stored
  u32 orientation, mode;
  u32 drops_alpha, drops_low_byte;
  u32 depth, colour, interlaced;
  u32 pixel_bytes;  // how far back the filters look: a pixel's bytes, and at least one
  u32 first_data;   // the first IDAT chunk
  u32 stream_bytes, raw_bytes;  // deflated and inflated
  u32 palette_at, palette_count, alphas_at, alpha_count;
  u32 key;  // the transparent colour: three bytes, red the lowest; or a grey of 16 bits
  u32 pass_at[PASSES], pitch[PASSES];  // within the inflated bytes; a row includes its filter byte
};

// A file and its scratch.
struct PngJob {
  PngFrame frame;
  u8* stream;  // padded to whole words
  u16* cells;
  u8* raw;
  u32 first_plane;  // its first thread block of `unfilter`
  u32 inflated;
};

// A pass has every (1 << x_shift)th pixel from x on, in every (1 << y_shift)th row from y on.
// A file that is not interlaced has all its pixels in pass 0.
struct Pass {
  u32 x, y, x_shift, y_shift;

  DEVICE u32 columns(u32 width) const { return (width + (1 << x_shift) - 1 - x) >> x_shift; }
  DEVICE u32 rows(u32 height) const { return (height + (1 << y_shift) - 1 - y) >> y_shift; }
};

DEVICE Pass pass_of(bool interlaced, u32 number) {
  const auto digit = [&](u32 digits) { return interlaced ? digits >> 4 * number & 15 : 0; };
  return {digit(0x0102040), digit(0x1020400), digit(0x0112233), digit(0x1122333)};
}

// The schedule of unfilter.cu, for a plane of so many bytes across and down.
struct Wavefront {
  u32 tiles, period, phases;  // in a band of 32 rows; from one band of a warp to its next; in all

  DEVICE Wavefront(u32 columns, u32 rows) {
    const u32 last_band = (rows - 1) / WARP;
    tiles = ceil_div(columns + WARP - 1, WARP);
    period = max(tiles, 2 * UNFILTER_WARPS);
    phases = last_band / UNFILTER_WARPS * period + last_band % UNFILTER_WARPS * 2 + tiles;
  }
};

// A file's work is counted, and not timed, so that it takes the same path on every card. The unit
// is meant to be a microsecond. Each of the two long stages may take 2 ms, and about three times
// what Pillow needs, which is taken to be 2 ns for an inflated byte and 10 for a deflated one.
constexpr u32 PHASE_COST = 4;   // of the wavefront
constexpr u32 TABLE_COST = 20;  // of a deflate block's Huffman codes
constexpr u32 WINDOW_COST = 3;  // and one for each word that a thread decodes, in each round

DEVICE u32 allowance(const PngFrame& frame) {
  return 2000 + frame.raw_bytes / 160 + frame.stream_bytes / 32;
}

// Counts a thread block that is ending. The last sets a flag in host memory, which only ends the
// host's sleep: the host then waits for the stream. Called by one thread.
DEVICE void note_end(u32* ended, u32 blocks, u32* flag) {
  if (atomicAdd(ended, 1u) == blocks - 1) *flag = 1;
}
