// A row of the view table: how one output is made from one image. The box of the image is resized,
// and a window of the result is the output. This is C as well, and views.py reads it.

struct Axis {
  i64 image, box_start, box, resized;
  i64 window_start, window;  // the start is negative where the window is padded
  i64 reverse;
  i64 table;             // where this axis starts among its view's weights
  i64 first_used, used;  // the image's rows or columns that any tap touches
};

struct Shares {
  i64 weights;   // words
  i64 between;   // pixels in the buffer between the passes
  i64 tiles[2];  // thread blocks of each pass
};

struct View {
  struct Axis axes[2];  // down, across
  i64 source, target;
  i64 down_first;        // the order of the passes
  struct Shares starts;  // of its share of each; until the launch, the shares' sizes
};
