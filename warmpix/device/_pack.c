/* packing.pack on several threads, without the GIL. Optional: packing.py has the reference.
 *
 * One core copies about 7 GB/s, a seventh of what the bus takes, and Python threads lose as much
 * in passing the GIL around as they gain. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum {
  MAX_HELPERS = 7,
  SPAN = 64 << 10,         /* bytes of the target that a thread takes at a time */
  WORTH_WAKING = 512 << 10,
  SPIN_NS = 150000,        /* how long a helper stays awake: pieces come in quick succession */
};

typedef struct {
  char *target;
  Py_ssize_t size, count;
  const Py_ssize_t *offsets;
  const Py_buffer *parts;
  atomic_long next_span;
} Job;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER; /* held by the caller who has the helpers */
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static _Atomic(Job *) current;
static atomic_uint jobs_posted, helpers_inside;
static int helpers;

static void copy_spans(Job *job) {
  Py_ssize_t i = 0, start;
  while ((start = atomic_fetch_add(&job->next_span, 1) * SPAN) < job->size) {
    const Py_ssize_t end = start + SPAN < job->size ? start + SPAN : job->size;
    for (; i < job->count && job->offsets[i] < end; ++i) {
      const Py_ssize_t offset = job->offsets[i], stop = offset + job->parts[i].len;
      const Py_ssize_t from = offset > start ? offset : start, to = stop < end ? stop : end;
      if (from < to) memcpy(job->target + from, (char *)job->parts[i].buf + (from - offset), to - from);
      if (stop > end) break;
    }
  }
}

static long long now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *help(void *unused) {
  for (unsigned seen = 0;;) {
    for (const long long until = now_ns() + SPIN_NS; jobs_posted == seen && now_ns() < until;) {}
    if (jobs_posted == seen) {
      pthread_mutex_lock(&sleep_lock);
      while (jobs_posted == seen) pthread_cond_wait(&wake, &sleep_lock);
      pthread_mutex_unlock(&sleep_lock);
    }
    seen = jobs_posted;
    ++helpers_inside; /* before the job is read, so that its owner cannot leave unseen */
    Job *job = current;
    if (job) copy_spans(job);
    --helpers_inside;
  }
  return unused;
}

static void start_helpers(int wanted) {
  sigset_t all, former;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &former); /* signals are for Python's threads */
  for (pthread_t thread; helpers < wanted && !pthread_create(&thread, NULL, help, NULL); ++helpers)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &former, NULL);
}

static void run(Job *job, int threads) {
  const int wanted = threads - 1 < MAX_HELPERS ? threads - 1 : MAX_HELPERS;
  if (wanted < 1 || job->size < WORTH_WAKING || pthread_mutex_trylock(&turn)) {
    copy_spans(job);
    return;
  }
  if (helpers < wanted) start_helpers(wanted);
  current = job;
  pthread_mutex_lock(&sleep_lock);
  ++jobs_posted;
  pthread_mutex_unlock(&sleep_lock);
  pthread_cond_broadcast(&wake);
  copy_spans(job);
  current = NULL;
  while (helpers_inside) sched_yield();
  pthread_mutex_unlock(&turn);
}

static void forget_helpers(void) { /* a forked child has none */
  pthread_mutex_init(&turn, NULL);
  pthread_mutex_init(&sleep_lock, NULL);
  pthread_cond_init(&wake, NULL);
  current = NULL, helpers_inside = 0, helpers = 0;
}

static PyObject *pack(PyObject *module, PyObject *args) {
  Py_buffer target;
  Py_ssize_t start, taken = 0;
  PyObject *offset_list, *part_list;
  int threads;
  (void)module;
  if (!PyArg_ParseTuple(args, "w*nO!O!i", &target, &start, &PyList_Type, &offset_list, &PyList_Type,
                        &part_list, &threads))
    return NULL;
  const Py_ssize_t count = PyList_Size(part_list);
  Py_ssize_t *offsets = PyMem_Malloc((count + 1) * sizeof *offsets);
  Py_buffer *parts = PyMem_Malloc((count + 1) * sizeof *parts);
  if (!offsets || !parts) PyErr_NoMemory();
  for (; taken < count && !PyErr_Occurred(); ++taken) {
    PyObject *offset = PyList_GetItem(offset_list, taken), *part = PyList_GetItem(part_list, taken);
    if (!offset || !part) break;
    offsets[taken] = PyLong_AsSsize_t(offset) - start;
    if (PyErr_Occurred() || PyObject_GetBuffer(part, &parts[taken], PyBUF_SIMPLE)) break;
  }
  if (!PyErr_Occurred()) {
    Job job = {target.buf, target.len, count, offsets, parts, 0};
    Py_BEGIN_ALLOW_THREADS
    run(&job, threads);
    Py_END_ALLOW_THREADS
  }
  while (taken) PyBuffer_Release(&parts[--taken]);
  PyMem_Free(offsets);
  PyMem_Free(parts);
  PyBuffer_Release(&target);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"pack", pack, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pack", .m_methods = methods};

PyMODINIT_FUNC PyInit__pack(void) {
  pthread_atfork(NULL, NULL, forget_helpers);
  return PyModule_Create(&definition);
}
