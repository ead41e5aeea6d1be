/* The blob's holes. cache/regions.py has the reference. */

#include "native.h"

enum { FIRST = 0, LAST = 1, NONE = -1, SAMPLES = 8 };

typedef struct {
  int32_t left, right;   /* its neighbours in the blob; left is NONE once it is taken out */
  int32_t before, after; /* in the bin of the hole that follows it */
} Node;

/* Each function's arguments start with these four. */
typedef struct {
  Node *nodes;
  int32_t *bins;
  Layout *layouts;
  const i64 *sizes;
} Blob;

static Blob blob_of(const Arguments *a) {
  return (Blob){a->arrays[0].buf, a->arrays[1].buf, a->arrays[2].buf, a->arrays[3].buf};
}

static i64 start_of(const Blob *blob, i64 slot) { return blob->layouts[slot].address; }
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

static i64 find_hole(const Blob *blob, i64 size, i64 free_bytes) {
  int bin = bin_of(size);
  for (i64 slot = blob->bins[bin], n = 0; slot != NONE && n < SAMPLES; slot = blob->nodes[slot].after, ++n)
    if (hole_after(blob, slot) >= size) return slot;
  for (const int last = bin_of(free_bytes); ++bin <= last;)
    if (blob->bins[bin] != NONE) return blob->bins[bin];
  return NONE;
}

static void put_after(const Blob *blob, i64 left, i64 slot) {
  const i64 right = blob->nodes[left].right;
  unlink_hole(blob, left);
  blob->layouts[slot].address = end_of(blob, left);
  blob->nodes[slot].left = left, blob->nodes[slot].right = right;
  blob->nodes[left].right = blob->nodes[right].left = slot;
  link_hole(blob, slot);
}

static void take_out(const Blob *blob, i64 slot) {
  const i64 left = blob->nodes[slot].left, right = blob->nodes[slot].right;
  unlink_hole(blob, left), unlink_hole(blob, slot);
  blob->nodes[left].right = right, blob->nodes[right].left = left;
  blob->nodes[slot].left = NONE;
  link_hole(blob, left);
}

/* Moves the bounds apart, over unreferenced slots, until `size` bytes lie between. Tells if they do. */
static int widen(const Blob *blob, const int32_t *refcounts, i64 *left, i64 *right, i64 size) {
  while (start_of(blob, *right) - end_of(blob, *left) < size) {
    if (*right != LAST && !refcounts[*right]) *right = blob->nodes[*right].right;
    else if (*left != FIRST && !refcounts[*left]) *left = blob->nodes[*left].left;
    else return 0;
  }
  return 1;
}

typedef struct { /* regions.Fitting */
  i64 free_bytes, slack, giant_size, unplaced, evicted, tried, spared;
} Fitting;

FUNCTION(regions_fit) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaaaaaaaa", args, count)) return NULL;
  const Blob blob = blob_of(&a);
  const int32_t *refcounts = a.arrays[4].buf;
  const i64 *slots = a.arrays[5].buf, *candidates = a.arrays[6].buf;
  i64 *unplaced = a.arrays[7].buf;
  int32_t *evicted = a.arrays[8].buf;
  Fitting *state = a.arrays[9].buf;
  for (i64 i = 0; i < a.arrays[5].len / 8; ++i) {
    const i64 size = blob.sizes[slots[i]];
    i64 hole = find_hole(&blob, size, state->free_bytes);
    while (hole == NONE && state->tried < a.arrays[6].len / 8) {
      const i64 victim = candidates[state->tried++];
      const Node beside = blob.nodes[victim];
      i64 left = beside.left, right = beside.right;
      if (left == NONE) continue;
      if (refcounts[victim] || !widen(&blob, refcounts, &left, &right, size)) {
        ++state->spared;
        continue;
      }
      if (size <= state->giant_size && state->free_bytes < size + state->slack)
        left = beside.left, right = beside.right;
      for (i64 slot; (slot = blob.nodes[left].right) != right; take_out(&blob, slot))
        evicted[state->evicted++] = slot, state->free_bytes += blob.sizes[slot];
      if (hole_after(&blob, left) >= size) hole = left;
    }
    if (hole == NONE) unplaced[state->unplaced++] = slots[i];
    else put_after(&blob, hole, slots[i]), state->free_bytes -= size;
  }
  return finish_call(&a, 0);
}

FUNCTION(regions_vacate) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaaa", args, count)) return NULL;
  const Blob blob = blob_of(&a);
  const i64 *slots = a.arrays[4].buf;
  i64 freed = 0;
  for (i64 i = 0; i < a.arrays[4].len / 8; ++i) take_out(&blob, slots[i]), freed += blob.sizes[slots[i]];
  return finish_call(&a, freed);
}

static PyMethodDef functions[] = {ENTRY(regions_fit), ENTRY(regions_vacate), {0}};

int add_regions(PyObject *module) { return PyModule_AddFunctions(module, functions); }
