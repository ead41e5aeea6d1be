/* The blob's holes. cache/regions.py has the reference. */

#include "native.h"

enum { FIRST = 0, LAST = 1, NONE = -1, BINS = 1024, SAMPLES = 8, LAYOUT_WORDS = 5 };

typedef struct {
  int32_t left, right;   /* its neighbours in the blob */
  int32_t before, after; /* in the bin of the hole that follows it */
} Node;

/* Each function's arguments start with these four. A layout starts with its address. */
typedef struct {
  Node *nodes;
  int32_t *bins;
  i64 *layouts;
  const i64 *sizes;
} Blob;

static Blob blob_of(const Arguments *a) {
  return (Blob){a->arrays[0].buf, a->arrays[1].buf, a->arrays[2].buf, a->arrays[3].buf};
}

static i64 start_of(const Blob *blob, i64 slot) { return blob->layouts[slot * LAYOUT_WORDS]; }
static i64 end_of(const Blob *blob, i64 slot) { return start_of(blob, slot) + blob->sizes[slot]; }
static i64 hole_after(const Blob *blob, i64 slot) {
  return start_of(blob, blob->nodes[slot].right) - end_of(blob, slot);
}

static int bin_of(i64 size) {
  const int shift = size < 32 ? 0 : 59 - __builtin_clzll(size);
  return (shift << 4) + (size >> shift);
}

static void link_hole(const Blob *blob, i64 slot) {
  const i64 size = hole_after(blob, slot);
  if (!size) return;
  int32_t *first = &blob->bins[bin_of(size)];
  blob->nodes[slot].before = NONE, blob->nodes[slot].after = *first;
  if (*first != NONE) blob->nodes[*first].before = slot;
  *first = slot;
}

static void unlink_hole(const Blob *blob, i64 slot) {
  const i64 size = hole_after(blob, slot);
  const Node node = blob->nodes[slot];
  if (!size) return;
  *(node.before == NONE ? &blob->bins[bin_of(size)] : &blob->nodes[node.before].after) = node.after;
  if (node.after != NONE) blob->nodes[node.after].before = node.before;
}

static i64 find_hole(const Blob *blob, i64 size) {
  int bin = bin_of(size);
  for (i64 slot = blob->bins[bin], n = 0; slot != NONE && n < SAMPLES; slot = blob->nodes[slot].after, ++n)
    if (hole_after(blob, slot) >= size) return slot;
  while (++bin < BINS)
    if (blob->bins[bin] != NONE) return blob->bins[bin];
  return NONE;
}

LEAF(regions_fit) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaaaa", args, count)) return NULL;
  const Blob blob = blob_of(&a);
  const i64 *slots = a.arrays[4].buf;
  i64 *left_over = a.arrays[5].buf, taken = 0;
  for (i64 i = 0, n = a.arrays[4].len / 8; i < n; ++i) {
    const i64 slot = slots[i], left = find_hole(&blob, blob.sizes[slot]);
    left_over[i] = left == NONE;
    if (left == NONE) continue;
    const i64 right = blob.nodes[left].right;
    unlink_hole(&blob, left);
    blob.layouts[slot * LAYOUT_WORDS] = end_of(&blob, left);
    blob.nodes[slot].left = left, blob.nodes[slot].right = right;
    blob.nodes[left].right = blob.nodes[right].left = slot;
    link_hole(&blob, slot);
    taken += blob.sizes[slot];
  }
  return finish_call(&a, taken);
}

LEAF(regions_vacate) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaaa", args, count)) return NULL;
  const Blob blob = blob_of(&a);
  const i64 *slots = a.arrays[4].buf;
  i64 freed = 0;
  for (i64 i = 0; i < a.arrays[4].len / 8; ++i) {
    const i64 slot = slots[i], left = blob.nodes[slot].left, right = blob.nodes[slot].right;
    unlink_hole(&blob, left), unlink_hole(&blob, slot);
    blob.nodes[left].right = right, blob.nodes[right].left = left;
    link_hole(&blob, left);
    blob.layouts[slot * LAYOUT_WORDS] = 0;
    freed += blob.sizes[slot];
  }
  return finish_call(&a, freed);
}

LEAF(regions_widen) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaaaaaa", args, count)) return NULL;
  const Blob blob = blob_of(&a);
  const int32_t *holds = a.arrays[4].buf;
  const i64 *anchors = a.arrays[5].buf, *wanted = a.arrays[6].buf;
  i64 *spans = a.arrays[7].buf, found = 0;
  for (i64 i = 0; i < a.arrays[5].len / 8; ++i) {
    i64 left = blob.nodes[anchors[i]].left, right = blob.nodes[anchors[i]].right, length = 1;
    for (; start_of(&blob, right) - end_of(&blob, left) < wanted[i]; ++length) {
      if (right != LAST && !holds[right]) right = blob.nodes[right].right;
      else if (left != FIRST && !holds[left]) left = blob.nodes[left].left;
      else break;
    }
    const int enough = start_of(&blob, right) - end_of(&blob, left) >= wanted[i];
    spans[2 * i] = blob.nodes[left].right, spans[2 * i + 1] = enough ? length : 0;
    found += enough;
  }
  return finish_call(&a, found);
}

LEAF(regions_list) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaa", args, count)) return NULL;
  const Node *nodes = a.arrays[0].buf;
  const i64 *spans = a.arrays[1].buf;
  i64 *out = a.arrays[2].buf;
  for (i64 i = 0; i < a.arrays[1].len / 16; ++i)
    for (i64 slot = spans[2 * i], n = spans[2 * i + 1]; n--; slot = nodes[slot].right) *out++ = slot;
  return finish_call(&a, 0);
}

static PyMethodDef functions[] = {ENTRY(regions_fit), ENTRY(regions_vacate), ENTRY(regions_widen),
                                  ENTRY(regions_list), {0}};

int add_regions(PyObject *module) { return PyModule_AddFunctions(module, functions); }
