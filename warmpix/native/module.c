#include "native.h"

int add_type(PyObject *module, const char *name, PyType_Spec *spec) {
  PyObject *type = PyType_FromSpec(spec);
  const int failed = !type || PyModule_AddObjectRef(module, name, type);
  Py_XDECREF(type);
  return failed ? -1 : 0;
}

#include <string.h>

int read_arguments(Arguments *read, const char *format, PyObject *const *args, Py_ssize_t count) {
  if (count != (Py_ssize_t)strlen(format))
    return PyErr_Format(PyExc_TypeError, "expected the arguments %s", format), 0;
  for (read->count = 0; read->count < count && !PyErr_Occurred(); ++read->count) {
    const int i = read->count;
    read->arrays[i].obj = read->arrays[i].buf = NULL;
    if (format[i] == 'i') read->numbers[i] = (i64)PyLong_AsUnsignedLongLongMask(args[i]);
    if (format[i] == 'd') read->floats[i] = PyFloat_AsDouble(args[i]);
    if (format[i] == 'a' || (format[i] == 'n' && args[i] != Py_None))
      PyObject_GetBuffer(args[i], &read->arrays[i], PyBUF_SIMPLE);
  }
  if (!PyErr_Occurred()) return 1;
  finish_call(read, 0);
  return 0;
}

PyObject *finish_call(Arguments *read, i64 result) {
  while (read->count) PyBuffer_Release(&read->arrays[--read->count]);
  return PyErr_Occurred() ? NULL : PyLong_FromLongLong(result);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_helper"};

PyMODINIT_FUNC PyInit__helper(void) {
  PyObject *module = PyModule_Create(&definition);
  int (*const parts[])(PyObject *) = {add_threads, add_packing, add_files,  add_launching, add_signals,
                                      add_columns, add_index,   add_queues, add_regions,   add_views,
                                      add_keys,    add_markers, add_drafts};
  for (size_t i = 0; module && i < sizeof parts / sizeof *parts; ++i)
    if (parts[i](module)) Py_CLEAR(module);
  return module;
}
