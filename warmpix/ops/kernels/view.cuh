// A row of the view table: one resize. The box of the image is resized, and a window of the result
// is the output. Only the box's region is shown, but taps reach into the rest of it, as with Pillow's
// `resize(box=)`. This is C as well, and resize/views.py reads it.

enum Mode { MODE_RGB, MODE_L, MODE_P, MODE_LA, MODE_RGBA };  // as in core/images.py
enum Filter { NEAREST, BILINEAR, BICUBIC, LANCZOS, BOX, HAMMING };
enum Arithmetic { PILLOW, TORCH, TORCH_FLOAT, OPENCV, TORCH_VALUES };

#define CHANNELS_OF(mode) (0x42113u >> 4 * (mode) & 15)

struct Axis {
  i64 image, box_start, box, resized;
  float region[2];           // its edges, from the box's start
  i64 window_start, window;  // the start is negative where the window is padded
  i64 reverse;
  i64 table;             // where this axis starts among its view's weights
  i64 first_used, used;  // the image's rows or columns that any tap touches
};

struct Shares {
  i64 weights;   // words
  i64 between;   // words in the buffer between the passes
  i64 tiles[2];  // thread blocks of each pass
};

struct View {
  struct Axis axes[2];  // down, across
  i64 source, target, mode;
  i64 filter, arithmetic;
  i64 grey;              // whether colours turn grey before the resize
  i64 has_region;        // whether that is not the whole box, before its edges were rounded
  i64 fill;              // red, green and blue, for the padding
  i64 conversion;        // its place in the launch's list
  i64 down_first;        // the order of the passes
  struct Shares starts;  // of its share of each
};
