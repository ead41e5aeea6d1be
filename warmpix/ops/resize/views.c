/* The rows of a view table, and random draws. views.py, seeds.py and boxes.py have the
 * references, which these follow operation by operation. */

#include "../../native/native.h"

#include <math.h>

#include "../kernels/view.cuh"

enum { TILE = 32, TRIES = 10 };

typedef struct { /* ResizeSpec.numbers */
  i64 resize[2], shorter_side, crop[2], crop_rounding, filter, arithmetic, grey, fill;
} ResizeSpec;

enum { EVEN, FLOOR, TRUNCATE }; /* CropRounding */

static i64 least(i64 a, i64 b) { return a < b ? a : b; }
static i64 most(i64 a, i64 b) { return a > b ? a : b; }
static i64 tiles_of(const i64 *size) { return (size[0] + TILE - 1) / TILE * ((size[1] + TILE - 1) / TILE); }

static struct View plan_view(const i64 *image, const i64 *box, const i64 *resized, const ResizeSpec *how) {
  struct View view = {.source = image[0], .mode = image[3], .filter = how->filter,
                      .arithmetic = how->arithmetic, .grey = how->grey, .fill = how->fill};
  const i64 *sides = box ? box + 2 : image + 1, shorter = least(sides[0], sides[1]);
  for (int i = 0; i < 2; ++i) {
    struct Axis *axis = &view.axes[i];
    axis->image = image[1 + i], axis->box_start = box ? box[i] : 0, axis->box = sides[i];
    axis->region[1] = (float)sides[i];
    axis->resized = how->resize[i] ? how->resize[i] : sides[i];
    if (how->shorter_side) axis->resized = how->shorter_side * sides[i] / shorter;
    if (resized) axis->resized = resized[i];
    axis->window = how->crop[i] ? how->crop[i] : axis->resized;
    const i64 spare = axis->resized - axis->window;
    axis->window_start = spare / 2;
    if (how->crop_rounding == EVEN && spare >= 0) axis->window_start = (i64)rint(spare / 2.0);
    if (how->crop_rounding == FLOOR) axis->window_start = (i64)floor(spare / 2.0);
  }
  return view;
}

FUNCTION(plan_views) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aanna", args, count)) return NULL;
  struct View *views = a.arrays[0].buf;
  const i64 *images = a.arrays[1].buf, *boxes = a.arrays[2].buf, *resized = a.arrays[3].buf;
  i64 longest = 0;
  for (i64 i = 0; i < a.arrays[0].len / (i64)sizeof *views; ++i) {
    views[i] = plan_view(images + 4 * i, boxes ? boxes + 4 * i : NULL, resized ? resized + 2 * i : NULL,
                         a.arrays[4].buf);
    for (const struct Axis *axis = views[i].axes; axis < views[i].axes + 2; ++axis)
      longest = most(most(longest, axis->box), most(axis->resized, axis->window));
  }
  return finish_call(&a, longest);
}

/* Returns the words of its weights. */
static i64 lay_out_axis(struct Axis *axis, i64 filter) {
  const i64 support = filter == LANCZOS ? 3 : filter == BICUBIC ? 2 : filter != NEAREST;
  const double scale = (double)(axis->region[1] - axis->region[0]) / axis->resized;
  const double reach = support * fmax(scale, 1) + 1;
  const double start = axis->box_start + (double)axis->region[0] + axis->window_start * scale;
  axis->first_used = least(most((i64)fmax(start - reach, 0), axis->box_start), axis->image - 1);
  const i64 end_used = least((i64)(start + axis->window * scale + reach + 1), axis->box_start + axis->box);
  axis->used = most(least(end_used, axis->image) - axis->first_used, 1);
  return ((((i64)fmin(2 * reach, axis->image) + 3) & -4) + 2) * axis->window;
}

FUNCTION(schedule_views) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aai", args, count)) return NULL;
  struct View *view = a.arrays[0].buf, *const end = view + a.arrays[0].len / sizeof *view;
  struct Shares sums = {0};
  i64 wide_views = 0;
  for (; view < end; ++view) {
    struct Axis *down = &view->axes[0], *across = &view->axes[1];
    if (view->mode == MODE_P) view->filter = NEAREST, view->arithmetic = PILLOW;
    const int is_wide = view->arithmetic >= TORCH_FLOAT;
    const int tall[] = {0, down->box > 100 * across->box,
                        down->box - down->resized > 2 * (across->box - across->resized)};
    view->down_first = view->arithmetic == PILLOW && tall[a.numbers[2]] && down->resized < down->box;
    view->starts = sums, across->table = lay_out_axis(down, view->filter);
    sums.weights += across->table + lay_out_axis(across, view->filter);
    const i64 between[] = {view->down_first ? down->window : down->used,
                           view->down_first ? across->used : across->window};
    sums.between += between[0] * between[1] * (is_wide ? CHANNELS_OF(view->mode) : 1);
    sums.tiles[0] += tiles_of(between), sums.tiles[1] += tiles_of((i64[]){down->window, across->window});
    wide_views += is_wide;
  }
  *(struct Shares *)a.arrays[1].buf = sums;
  return finish_call(&a, wide_views);
}

/* Number `n` of a seed's, in [0, 1), by SplitMix64. */
static u64 word(u64 seed, u64 n) {
  u64 x = seed + (n + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

static double uniform(u64 seed, u64 n) { return (i64)(word(seed, n) >> 11) * 0x1p-53; }

/* `bounds` are the least and the most of the scale, and then of the ratio. */
static void draw_box(i64 *box, const i64 *size, u64 seed, const double *bounds) {
  for (int attempt = 0; attempt < TRIES; ++attempt) {
    const double area = size[0] * size[1] * (bounds[0] + (bounds[1] - bounds[0]) * uniform(seed, attempt));
    const double ratio = bounds[2] * pow(bounds[3] / bounds[2], uniform(seed, TRIES + attempt));
    box[2] = (i64)rint(sqrt(area / ratio)), box[3] = (i64)rint(sqrt(area * ratio));
    if (box[2] <= 0 || box[3] <= 0 || box[2] > size[0] || box[3] > size[1]) continue;
    for (int i = 0; i < 2; ++i) box[i] = (i64)(uniform(seed, 2 * TRIES + i) * (size[i] - box[2 + i] + 1));
    return;
  }
  for (int i = 0; i < 2; ++i) {
    box[2 + i] = least(most((i64)rint(size[1 - i] * (i ? bounds[3] : 1 / bounds[2])), 1), size[i]);
    box[i] = (size[i] - box[2 + i]) / 2;
  }
}

FUNCTION(draw_boxes) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaadddd", args, count)) return NULL;
  i64 *boxes = a.arrays[0].buf;
  const i64 *sizes = a.arrays[1].buf;
  const u64 *seeds = a.arrays[2].buf;
  for (i64 i = 0; i < a.arrays[0].len / 32; ++i)
    draw_box(boxes + 4 * i, sizes + 2 * i, seeds[i], a.floats + 3);
  return finish_call(&a, 0);
}

FUNCTION(fill_words) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aai", args, count)) return NULL;
  u64 *words = a.arrays[0].buf, *const end = words + a.arrays[0].len / 8;
  const u64 *seeds = a.arrays[1].buf;
  for (u64 n = a.numbers[2]; words < end; ++n)
    for (i64 i = 0; i < a.arrays[1].len / 8; ++i) *words++ = word(seeds[i], n);
  return finish_call(&a, 0);
}

static PyMethodDef functions[] = {ENTRY(plan_views), ENTRY(schedule_views), ENTRY(draw_boxes),
                                  ENTRY(fill_words), {0}};

int add_views(PyObject *module) { return PyModule_AddFunctions(module, functions); }
