#include "native.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native"};

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && (add_packing(module) || add_launching(module))) Py_CLEAR(module);
  return module;
}
