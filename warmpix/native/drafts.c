/* Writes many files without the GIL, each whole or not at all. core/drafts.py has the reference. */

#include "native.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  PyObject *owners[2];
  const char *target, *draft;
  char *data;
  Py_ssize_t size;
} File;

/* Each of these returns 0, or an errno. */
static int write_all(int descriptor, const File *file) {
  for (Py_ssize_t done = 0, wrote; done < file->size;) {
    if ((wrote = write(descriptor, file->data + done, file->size - done)) >= 0) done += wrote;
    else if (errno != EINTR) return errno;
  }
  return 0;
}

static int send_out(int descriptor) {
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  return copy < 0 || close(copy) ? errno : 0;
}

static int link_as(int descriptor, const char *path) {
  char own[32];
  snprintf(own, sizeof own, "/proc/self/fd/%d", descriptor);
  return linkat(AT_FDCWD, own, AT_FDCWD, path, AT_SYMLINK_FOLLOW) ? errno : 0;
}

static int open_unnamed(const char *target) {
#ifdef O_TMPFILE
  char folder[PATH_MAX] = ".";
  const char *slash = strrchr(target, '/');
  if (slash) snprintf(folder, sizeof folder, "%.*s", (int)(slash - target + 1), target);
  return open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
#else
  return (void)target, -1;
#endif
}

static int is_at(const char *path, const struct stat *own) {
  struct stat found;
  return !lstat(path, &found) && found.st_dev == own->st_dev && found.st_ino == own->st_ino;
}

static int publish(const File *file) {
  if (unlink(file->draft) && errno != ENOENT) return errno;
  int descriptor = open_unnamed(file->target), error = 0;
  if (descriptor >= 0) {
    if ((error = write_all(descriptor, file)) || !link_as(descriptor, file->target))
      return close(descriptor), error;
    /* A link cannot replace a file, and a sandbox may allow none. */
    if (link_as(descriptor, file->draft)) close(descriptor), descriptor = -1;
  }
  if (descriptor < 0) {
    descriptor = open(file->draft, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor < 0) return errno;
    error = write_all(descriptor, file);
  }
  if (!error) error = send_out(descriptor);
  struct stat own;
  if (fstat(descriptor, &own) || !is_at(file->draft, &own))
    return close(descriptor), error ? error : EBUSY;
  if (close(descriptor) && !error) error = errno;
  if (!error && rename(file->draft, file->target)) error = errno;
  if (error && is_at(file->draft, &own)) unlink(file->draft);
  return error;
}

static void read_file_at(File *file, PyObject *const *lists, Py_ssize_t place) {
  const char **paths[] = {&file->target, &file->draft};
  for (int i = 0; i < 2; ++i) {
    PyObject *path = PyList_GetItem(lists[i], place);
    if (!path) return;
    if ((file->owners[i] = encode_path(path))) *paths[i] = PyBytes_AsString(file->owners[i]);
  }
  PyObject *data = PyList_GetItem(lists[2], place);
  if (data) PyBytes_AsStringAndSize(data, &file->data, &file->size);
}

FUNCTION(publish_files) {
  Arguments read;
  (void)module;
  if (!read_arguments(&read, "oooa", args, count)) return NULL;
  i64 *errors = read.arrays[3].buf;
  const Py_ssize_t total = read.arrays[3].len / sizeof *errors;
  File *files = PyMem_Calloc(total + 1, sizeof *files);
  if (!files) return PyErr_NoMemory(), finish_call(&read, 0);
  for (Py_ssize_t i = 0; i < total && !PyErr_Occurred(); ++i) read_file_at(files + i, args, i);
  if (!PyErr_Occurred()) {
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < total; ++i)
      errors[i] = files[i].target && files[i].draft ? publish(files + i) : EINVAL;
    Py_END_ALLOW_THREADS
  }
  for (Py_ssize_t i = 0; i < 2 * total; ++i) Py_XDECREF(files[i / 2].owners[i % 2]);
  PyMem_Free(files);
  return finish_call(&read, 0);
}

static PyMethodDef functions[] = {ENTRY(publish_files), {0}};

int add_drafts(PyObject *module) { return PyModule_AddFunctions(module, functions); }
