/* The native helper, warmpix.device._native. It only adds speed: Python can do all that it does. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

/* Each adds its part to the module, and returns 0, or -1 with an exception set. */
int add_packing(PyObject *module);
int add_launching(PyObject *module);
