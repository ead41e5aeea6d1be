/* The native helper, warmpix.native._helper: functions over arrays.
 *
 * It only adds speed. Each file names the Python that does the same without a compiler, and that
 * documents the arguments. Arrays are C-ordered and of the stated types, which is not checked. */

#include <Python.h>

#include <stdatomic.h>
#include <stdint.h>

typedef int64_t i64;
typedef uint64_t u64;

#define FUNCTION(name) static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define ENTRY(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

/* A call's arguments, read by a format: 'a' for an array, 'n' for None or an array, 'i' for a whole
 * number, 'd' for a float, and 'o' for any object. Each is kept at its own place. */
enum { MAX_ARGUMENTS = 12 };
typedef struct {
  Py_buffer arrays[MAX_ARGUMENTS];
  i64 numbers[MAX_ARGUMENTS];
  double floats[MAX_ARGUMENTS];
  int count;
} Arguments;

/* Returns 1, or 0 with an exception set. */
int read_arguments(Arguments *read, const char *format, PyObject *const *args, Py_ssize_t count);
/* Gives the arrays back, and returns `result` as an int. */
PyObject *finish_call(Arguments *read, i64 result);

/* Units of work that background threads share with their owner. */
typedef struct Work {
  void (*run)(struct Work *, long unit);
  long units;
  atomic_long next; /* the first unit that no thread has taken */
  atomic_int visitors;
  int posted_in; /* the process's count of forks + 1 while helpers may find it, else 0 */
  struct Work *later;
} Work;

void post_work(Work *work, int threads); /* with the GIL; optional */
void finish_work(Work *work);            /* does what is left, and waits for the helpers */
int work_is_done(Work *work);
int work_is_posted(Work *work);

/* A row of the layouts in cache/columns.py. */
typedef struct {
  i64 address, height, width, mode, decoder, overflow, original;
} Layout;
enum { ALIGNMENT = 256 };

/* A row of device/files.py. */
typedef struct {
  u64 name, place, content, changed; /* the stat signature */
  i64 size, error;
} FileStatus;

/* Fills `size` bytes from `offset` on. Returns 0, or the row's new error. */
int read_file(const char *path, const FileStatus *expected, char *to, i64 size, i64 offset);
/* New bytes, or NULL if no file can have that path. Sets no exception. */
PyObject *encode_path(PyObject *path);

/* Each adds its part to the module, and returns 0, or -1 with an exception set. */
int add_type(PyObject *module, const char *name, PyType_Spec *spec);
int add_threads(PyObject *module);
int add_packing(PyObject *module);
int add_files(PyObject *module);
int add_drafts(PyObject *module);
int add_keys(PyObject *module);
int add_markers(PyObject *module);
int add_launching(PyObject *module);
int add_index(PyObject *module);
int add_regions(PyObject *module);
int add_signals(PyObject *module);
int add_columns(PyObject *module);
int add_queues(PyObject *module);
int add_views(PyObject *module);
