/* Queues of slots, as doubly linked rings. cache/queues.py has the reference. */

#include "native.h"

enum { QUEUES = 2 }; /* the first nodes are the rings' heads, and slot s is node s + QUEUES */

typedef struct {
  int32_t before, after; /* both -1 for a slot that is in no queue */
} Node;

static void take_out(Node *nodes, i64 node) {
  const Node old = nodes[node];
  if (old.before < 0) return;
  nodes[old.before].after = old.after, nodes[old.after].before = old.before;
  nodes[node] = (Node){-1, -1};
}

LEAF(queue_move) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aai", args, count)) return NULL;
  Node *nodes = a.arrays[0].buf;
  const i64 *slots = a.arrays[1].buf, queue = a.numbers[2];
  for (i64 i = 0; i < a.arrays[1].len / 8; ++i) {
    const i64 node = slots[i] + QUEUES;
    take_out(nodes, node);
    if (queue < 0) continue;
    nodes[node] = (Node){nodes[queue].before, queue};
    nodes[nodes[queue].before].after = node, nodes[queue].before = node;
  }
  return finish_call(&a, 0);
}

LEAF(queue_pop) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aiaia", args, count)) return NULL;
  Node *nodes = a.arrays[0].buf;
  const i64 queue = a.numbers[1], *sizes = a.arrays[2].buf, room = a.arrays[4].len / 8;
  i64 wanted = a.numbers[3], *slots = a.arrays[4].buf, taken = 0;
  for (i64 node; wanted > 0 && taken < room && (node = nodes[queue].after) != queue;) {
    take_out(nodes, node);
    wanted -= sizes[slots[taken++] = node - QUEUES];
  }
  return finish_call(&a, taken);
}

/* cache/columns.py has the reference. */
LEAF(tally) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "aaaii", args, count)) return NULL;
  int32_t *holds = a.arrays[0].buf;
  i64 *reads = a.arrays[1].buf;
  const i64 *slots = a.arrays[2].buf;
  for (i64 i = 0; i < a.arrays[2].len / 8; ++i)
    holds[slots[i]] += a.numbers[3], reads[slots[i]] += a.numbers[4];
  return finish_call(&a, 0);
}

static PyMethodDef functions[] = {ENTRY(tally), ENTRY(queue_move), ENTRY(queue_pop), {0}};

int add_queues(PyObject *module) { return PyModule_AddFunctions(module, functions); }
