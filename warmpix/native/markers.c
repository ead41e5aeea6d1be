/* The end of a JPEG's scan. frontends/recorder/soundness.py has the reference. */

#include "native.h"

#include <string.h>

FUNCTION(find_marker) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "ai", args, count)) return NULL;
  const unsigned char *data = a.arrays[0].buf, *found;
  const i64 size = a.arrays[0].len;
  for (i64 at = a.numbers[1]; at < size - 1 && (found = memchr(data + at, 0xFF, size - 1 - at)); at = found - data + 1)
    if (found[1] && found[1] != 0xFF && (found[1] & 0xF8) != 0xD0) return finish_call(&a, found - data);
  return finish_call(&a, size);
}

static PyMethodDef functions[] = {ENTRY(find_marker), {0}};

int add_markers(PyObject *module) { return PyModule_AddFunctions(module, functions); }
