/* Background threads for copying and reading.
 *
 * One core copies about 7 GB/s, a seventh of what the bus takes, and Python threads lose as much
 * in passing the GIL around as they gain. */

#include "native.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

enum {
  MAX_HELPERS = 15,
  SPIN_NS = 400000, /* how long a thread stays awake: work comes in quick succession */
  NAP_NS = 50000,   /* of a thread that waits for a disk, or for a long kernel */
};

static sem_t wake;
static atomic_int sleepers; /* that nobody has begun to wake */
static atomic_int may_sleep; /* so many, as the latest work has no use for them */
static atomic_flag queue_lock = ATOMIC_FLAG_INIT; /* a mutex would put helpers to sleep */
static Work *queue;
static atomic_uint posts;
static int helpers, forks, can_sleep; /* without semaphores there are no helpers */

static void relax(unsigned turn) {
#if defined(__x86_64__)
  _mm_pause(); /* leaves the core to its other hardware thread */
#endif
  if (turn % 1024 == 1023) sched_yield();
}

static void lock_queue(void) {
  for (unsigned turn = 0; atomic_flag_test_and_set(&queue_lock); ++turn) relax(turn);
}

static void run_units(Work *work) {
  for (long unit; (unit = atomic_fetch_add(&work->next, 1)) < work->units;) work->run(work, unit);
}

static long long now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int wake_one(void) {
  for (int count = sleepers; count > may_sleep;)
    if (atomic_compare_exchange_weak(&sleepers, &count, count - 1)) return sem_post(&wake), 1;
  return 0;
}

/* A helper may sleep through some work. Its owner does what is left of it. */
static void await_more_than(unsigned seen) {
  for (const long long until = now_ns() + SPIN_NS; posts == seen && now_ns() < until;) relax(0);
  if (posts == seen) atomic_fetch_add(&sleepers, 1), sem_wait(&wake);
  while (wake_one()) continue;
}

static void *help(void *unused) {
  for (;;) {
    const unsigned seen = posts;
    lock_queue();
    Work *work = queue;
    while (work && work->next >= work->units) work = work->later;
    if (work) ++work->visitors; /* within the lock, so that its owner cannot leave unseen */
    atomic_flag_clear(&queue_lock);
    if (work) run_units(work), --work->visitors;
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
  may_sleep = helpers > wanted ? helpers - wanted : 0;
  ++posts;
  if (sleepers == helpers) wake_one();
}

static void forget_helpers(void) { /* a forked child has none */
  can_sleep = sem_init(&wake, 0, 0) == 0;
  atomic_flag_clear(&queue_lock);
  queue = NULL, helpers = 0, ++forks;
  sleepers = 0;
}

/* Puts `work` at the end of the queue, or takes it out. */
static void requeue(Work *work, int add) {
  lock_queue();
  Work **link = &queue;
  while (*link && *link != work) link = &(*link)->later;
  if (add) *link = work;
  else if (*link) *link = work->later;
  atomic_flag_clear(&queue_lock);
}

void post_work(Work *work, int threads) {
  if (threads < 2) return;
  work->posted_in = forks + 1;
  requeue(work, 1);
  call_helpers(threads);
}

int work_is_posted(Work *work) { return work->posted_in == forks + 1; }

int work_is_done(Work *work) { return work->next >= work->units && !work->visitors; }

void finish_work(Work *work) {
  run_units(work);
  if (!work_is_posted(work)) return;
  requeue(work, 0);
  const long long until = now_ns() + SPIN_NS;
  for (unsigned turn = 0; work->visitors; ++turn)
    if (now_ns() < until) relax(turn);
    else nanosleep(&(struct timespec){0, NAP_NS}, NULL);
  work->posted_in = 0;
}

FUNCTION(wake_workers) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "i", args, count)) return NULL;
  call_helpers((int)a.numbers[0]);
  return finish_call(&a, 0);
}

/* device/flags.py has the reference. */
FUNCTION(await_flag) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "ad", args, count)) return NULL;
  const volatile uint32_t *flag = a.arrays[0].buf;
  const long long until = now_ns() + (long long)(a.floats[1] * 1e9);
  Py_BEGIN_ALLOW_THREADS
  while (!*flag && now_ns() < until) nanosleep(&(struct timespec){0, NAP_NS}, NULL);
  Py_END_ALLOW_THREADS
  return finish_call(&a, *flag);
}

static PyMethodDef functions[] = {ENTRY(wake_workers), ENTRY(await_flag), {0}};

int add_threads(PyObject *module) {
  can_sleep = sem_init(&wake, 0, 0) == 0;
  pthread_atfork(NULL, NULL, forget_helpers);
  return PyModule_AddFunctions(module, functions);
}
