/* packing.Packing on background threads. packing.py has the reference.
 *
 * One core copies about 7 GB/s, a seventh of what the bus takes, and Python threads lose as much
 * in passing the GIL around as they gain. */

#include "native.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

enum {
  MAX_HELPERS = 15,
  SPAN = 64 << 10, /* bytes of the target that a thread takes at a time */
  WORTH_WAKING = 512 << 10,
  SPIN_NS = 400000, /* how long a helper stays awake: jobs come in quick succession */
};

typedef struct Job {
  PyObject_HEAD
  Py_buffer target, *parts;
  Py_ssize_t count, *offsets;
  atomic_long next; /* the start of the first span that no thread has taken */
  atomic_int visitors;
  int for_device;
  int queued_in; /* the process's `forks` + 1 while helpers may find the job, else 0 */
  struct Job *later;
} Job;

static sem_t wake;
static atomic_int sleepers; /* that nobody has begun to wake */
static atomic_flag queue_lock = ATOMIC_FLAG_INIT; /* a mutex would put helpers to sleep */
static Job *queue;
static atomic_uint jobs_posted;
static int helpers, forks, can_sleep; /* macOS has no such semaphores, and so no helpers */

static void relax(unsigned turn) {
#if defined(__x86_64__)
  _mm_pause(); /* leaves the core to its other hardware thread */
#endif
  if (turn % 1024 == 1023) sched_yield();
}

static void lock_queue(void) {
  for (unsigned turn = 0; atomic_flag_test_and_set(&queue_lock); ++turn) relax(turn);
}

static void copy(char *to, const char *from, size_t size, int for_device) {
#if defined(__x86_64__)
  if (for_device && (size_t)to % 16 == 0) { /* past the caches: no core will read it */
    for (; size >= 64; size -= 64, to += 64, from += 64) {
      __builtin_prefetch(from + 2048, 0, 2);
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
    }
    _mm_sfence();
  }
#endif
  memcpy(to, from, size);
}

static void copy_spans(Job *job) {
  const Py_ssize_t size = job->target.len;
  for (Py_ssize_t i = 0, start; (start = atomic_fetch_add(&job->next, SPAN)) < size;) {
    const Py_ssize_t end = start + SPAN < size ? start + SPAN : size;
    for (; i < job->count && job->offsets[i] < end; ++i) {
      const Py_ssize_t offset = job->offsets[i], stop = offset + job->parts[i].len;
      const Py_ssize_t from = offset > start ? offset : start, to = stop < end ? stop : end;
      if (from < to)
        copy((char *)job->target.buf + from, (char *)job->parts[i].buf + (from - offset), to - from,
             job->for_device);
      if (stop > end) break;
    }
  }
}

static long long now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int wake_one(void) {
  for (int count = sleepers; count > 0;)
    if (atomic_compare_exchange_weak(&sleepers, &count, count - 1)) return sem_post(&wake), 1;
  return 0;
}

/* A helper may sleep through a job. Its owner does what is left of it. */
static void await_more_than(unsigned seen) {
  for (const long long until = now_ns() + SPIN_NS; jobs_posted == seen && now_ns() < until;) relax(0);
  if (jobs_posted == seen) atomic_fetch_add(&sleepers, 1), sem_wait(&wake);
  while (wake_one()) continue;
}

static void *help(void *unused) {
  for (;;) {
    const unsigned seen = jobs_posted;
    lock_queue();
    Job *job = queue;
    while (job && job->next >= job->target.len) job = job->later;
    if (job) ++job->visitors; /* within the lock, so that its owner cannot leave unseen */
    atomic_flag_clear(&queue_lock);
    if (job) copy_spans(job), --job->visitors;
    else await_more_than(seen);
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

/* Waking a thread can take 20 us of the waker's time, so helpers that are awake wake the others. */
static void call_helpers(int threads) {
  const int wanted = threads - 1 < MAX_HELPERS ? threads - 1 : MAX_HELPERS;
  if (can_sleep && helpers < wanted) start_helpers(wanted);
  ++jobs_posted;
  if (sleepers == helpers) wake_one();
}

static void forget_helpers(void) { /* a forked child has none */
  can_sleep = sem_init(&wake, 0, 0) == 0;
  atomic_flag_clear(&queue_lock);
  queue = NULL, helpers = 0, ++forks;
  sleepers = 0;
}

/* Puts `job` at the end of the queue, or takes it out. */
static void requeue(Job *job, int add) {
  lock_queue();
  Job **link = &queue;
  while (*link && *link != job) link = &(*link)->later;
  if (add) *link = job;
  else if (*link) *link = job->later;
  atomic_flag_clear(&queue_lock);
}

static void finish(Job *job) {
  copy_spans(job);
  requeue(job, 0);
  for (unsigned turn = 0; job->visitors; ++turn) relax(turn);
}

static int is_done(Job *job) { return job->next >= job->target.len && !job->visitors; }

static PyObject *done(PyObject *self, PyObject *unused) {
  (void)unused;
  return PyBool_FromLong(is_done((Job *)self));
}

static PyObject *synchronize(PyObject *self, PyObject *unused) {
  Job *job = (Job *)self;
  (void)unused;
  if (is_done(job)) Py_RETURN_NONE;
  Py_BEGIN_ALLOW_THREADS
  finish(job);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

static void drop(PyObject *self) {
  Job *job = (Job *)self;
  PyTypeObject *type = Py_TYPE(self);
  if (job->queued_in == forks + 1) finish(job);
  while (job->count) PyBuffer_Release(&job->parts[--job->count]);
  PyBuffer_Release(&job->target);
  PyMem_Free(job->offsets), PyMem_Free(job->parts), PyObject_Free(self);
  Py_DECREF(type);
}

static int read_parts(Job *job, Py_ssize_t start, PyObject *offsets, PyObject *parts) {
  const Py_ssize_t count = PyList_Size(parts);
  job->offsets = PyMem_Malloc((count + 1) * sizeof *job->offsets);
  job->parts = PyMem_Malloc((count + 1) * sizeof *job->parts);
  if (!job->offsets || !job->parts) return PyErr_NoMemory(), 0;
  for (Py_ssize_t i = 0; i < count; job->count = ++i) {
    PyObject *offset = PyList_GetItem(offsets, i), *part = PyList_GetItem(parts, i);
    if (!offset || !part) return 0;
    job->offsets[i] = PyLong_AsSsize_t(offset) - start;
    if (PyErr_Occurred() || PyObject_GetBuffer(part, &job->parts[i], PyBUF_SIMPLE)) return 0;
  }
  return 1;
}

static PyObject *begin(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Job *job = (Job *)PyType_GenericAlloc(type, 0);
  PyObject *offsets, *parts;
  Py_ssize_t start;
  int threads;
  (void)keywords;
  if (!job) return NULL;
  if (!PyArg_ParseTuple(args, "w*nO!O!ip", &job->target, &start, &PyList_Type, &offsets, &PyList_Type,
                        &parts, &threads, &job->for_device) ||
      !read_parts(job, start, offsets, parts)) {
    Py_DECREF(job);
    return NULL;
  }
  if (job->target.len < WORTH_WAKING) {
    copy_spans(job);
  } else if (threads > 1) {
    job->queued_in = forks + 1;
    requeue(job, 1);
    call_helpers(threads);
  }
  return (PyObject *)job;
}

static PyObject *rouse(PyObject *module, PyObject *count) {
  const long threads = PyLong_AsLong(count);
  (void)module;
  if (PyErr_Occurred()) return NULL;
  call_helpers((int)threads);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"done", done, METH_NOARGS, NULL}, {"synchronize", synchronize, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, begin}, {Py_tp_dealloc, drop}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"warmpix.device._native.Packing", sizeof(Job), 0, Py_TPFLAGS_DEFAULT, slots};
static PyMethodDef functions[] = {{"rouse", rouse, METH_O, NULL}, {0}};

int add_packing(PyObject *module) {
  PyObject *type = PyType_FromSpec(&spec);
  const int failed = !type || PyModule_AddObjectRef(module, "Packing", type);
  Py_XDECREF(type);
  can_sleep = sem_init(&wake, 0, 0) == 0;
  pthread_atfork(NULL, NULL, forget_helpers);
  return failed ? -1 : PyModule_AddFunctions(module, functions);
}
