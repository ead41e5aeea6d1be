// Just enough of CUDA to compile the kernels, unchanged, as host C++.
//
// Thread blocks run one after another. A block's threads are fibers, which take turns at barriers
// and warp collectives. Races between blocks cannot show here; the GPU tests cover those.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>
#if !defined(__x86_64__) || !defined(__linux__)
#include <ucontext.h>
#endif

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define DYNAMIC_SHARED(name) uint4* name = (uint4*)fibers::dynamic_shared

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx;

// The scheduler is not what is being checked, and would take most of the time.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

namespace fibers {

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 64 << 10, HOST = MAX_THREADS;
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static void* dynamic_shared;
static void (*body)();
static void start();

#if defined(__x86_64__) && defined(__linux__)
// swapcontext makes a system call for every switch, which is fifty times slower.
static void* contexts[MAX_THREADS + 1];
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(".text\n.hidden switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");
UNCHECKED inline void go(unsigned from, unsigned to) { switch_stack(&contexts[from], contexts[to]); }
UNCHECKED inline void create(unsigned t) {
  void** top = (void**)(stacks[t] + STACK_BYTES) - 8 * (t % 64);  // spread over the cache's sets
  top[-2] = (void*)start;
  contexts[t] = top - 8;
}
#else
static ucontext_t contexts[MAX_THREADS + 1];
inline void go(unsigned from, unsigned to) { swapcontext(&contexts[from], &contexts[to]); }
inline void create(unsigned t) {
  getcontext(&contexts[t]);
  contexts[t].uc_stack.ss_sp = stacks[t], contexts[t].uc_stack.ss_size = STACK_BYTES;
  makecontext(&contexts[t], start, 0);
}
#endif

// A thread may run while its counter is past its mark.
constexpr unsigned NEVER = ~0u;
static struct {
  const unsigned* counter;
  unsigned mark;
} waits[MAX_THREADS];
static unsigned thread_count, unfinished, turn;
static bool backwards;

// Passes alternate in direction, so that a missing barrier is not hidden by an order that suits.
UNCHECKED inline unsigned next_thread() {
  for (unsigned tried = 0; tried < 2 * thread_count; ++tried) {
    if (++turn >= thread_count) turn = 0, backwards = !backwards;
    const unsigned t = backwards ? thread_count - 1 - turn : turn;
    if (*waits[t].counter > waits[t].mark) return threadIdx.x = t;
  }
  fputs("threads wait at different barriers\n", stderr), abort();
}

UNCHECKED inline void wait(const unsigned& counter, unsigned mark) {
  const unsigned t = threadIdx.x;
  waits[t] = {&counter, mark};
  if (const unsigned next = next_thread(); next != t) go(t, next);
}

static struct {
  unsigned generation, arrived, votes, result;
} barrier;

UNCHECKED inline void open_barrier_if_full() {
  if (barrier.arrived == unfinished) barrier = {barrier.generation + 1, 0, 0, barrier.votes};
}

// A warp's collectives are numbered. A lane logs what it brings to each, and waits only for the
// lanes that it reads, so most shuffles take no switch.
constexpr unsigned LOG_DEPTH = 64;
static unsigned joined[MAX_THREADS], progress[MAX_THREADS];  // alike until the thread has finished
static uint32_t logs[LOG_DEPTH][MAX_THREADS];
static struct {
  unsigned all_joined, ballot, generation, joined_by_barrier;
} warps[MAX_THREADS / 32];

UNCHECKED static unsigned meet_block(bool vote) {
  const unsigned t = threadIdx.x, generation = barrier.generation;
  auto& warp = warps[t / 32];
  if (warp.generation == generation && warp.joined_by_barrier != joined[t])
    fputs("some lanes of a warp skipped a collective\n", stderr), abort();
  warp.generation = generation, warp.joined_by_barrier = joined[t];
  ++barrier.arrived, barrier.votes += vote;
  open_barrier_if_full();
  wait(barrier.generation, generation);
  return barrier.result;
}

UNCHECKED inline unsigned join(uint32_t value) {
  const unsigned t = threadIdx.x, number = joined[t];
  logs[number % LOG_DEPTH][t] = value, progress[t] = ++joined[t];
  return number;
}

// Waits for the whole warp, and returns the lanes that brought anything but zero.
UNCHECKED inline unsigned ballot_of(unsigned number) {
  const unsigned first = threadIdx.x & ~31u;
  auto& warp = warps[first / 32];
  unsigned bits = 0;
  for (unsigned t = first; warp.all_joined <= number; ++t) {
    if (progress[t] <= number) wait(progress[t], number);
    bits |= unsigned(joined[t] > number && logs[number % LOG_DEPTH][t]) << t % 32;
    if (t % 32 == 31 && warp.all_joined <= number) warp.all_joined = number + 1, warp.ballot = bits;
  }
  return warp.ballot;
}

UNCHECKED static unsigned ballot(bool vote) { return ballot_of(join(vote)); }

UNCHECKED static uint32_t shuffle(uint32_t value, unsigned lane) {
  const unsigned number = join(value), source = (threadIdx.x & ~31u) + lane % 32;
  if (number % (LOG_DEPTH / 2) == LOG_DEPTH / 2 - 1) ballot_of(number);  // none laps another's log
  if (progress[source] <= number) wait(progress[source], number);
  return logs[number % LOG_DEPTH][source];
}

UNCHECKED static void start() {
  body();
  progress[threadIdx.x] = NEVER;
  if (--unfinished == 0) go(threadIdx.x, HOST);
  open_barrier_if_full();
  wait(barrier.generation, NEVER);
}

UNCHECKED static void run_block(unsigned threads) {
  turn = thread_count = unfinished = threads, barrier = {1};
  for (unsigned t = 0; t < threads; ++t)
    create(t), waits[t] = {&barrier.generation, 0}, joined[t] = progress[t] = 0, warps[t / 32] = {};
  go(HOST, next_thread());
}

template <class... Parameters, size_t... I>
static void call(void (*kernel)(Parameters...), const uint64_t* args, std::index_sequence<I...>) {
  kernel((Parameters)args[I]...);
}

// Returns false if the number of arguments is wrong.
template <class... Parameters>
static bool launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared,
                   const uint64_t* args, size_t count) {
  static_assert(((sizeof(Parameters) == 8) && ...), "kernel parameters are 64-bit words");
  if (count != sizeof...(Parameters)) return false;
  static void (*current)(Parameters...);
  static const uint64_t* current_args;
  current = kernel, current_args = args;
  body = [] { call(current, current_args, std::index_sequence_for<Parameters...>()); };
  dynamic_shared = malloc(shared);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(threads);
  free(dynamic_shared);
  return true;
}

}  // namespace fibers

#define LAUNCHER(name, threads)                                                                  \
  extern "C" bool launch_##name(unsigned blocks, size_t shared, const uint64_t* args, size_t n) { \
    return fibers::launch(name, blocks, threads, shared, args, n);                               \
  }

inline void __syncthreads() { fibers::meet_block(false); }
inline unsigned __syncthreads_count(bool vote) { return fibers::meet_block(vote); }
inline bool __syncthreads_and(bool vote) { return !fibers::meet_block(!vote); }
inline unsigned __ballot_sync(unsigned, bool vote) { return fibers::ballot(vote); }
inline void __syncwarp() { fibers::ballot(false); }
inline void __threadfence() {}
inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  return fibers::shuffle(value, lane);
}
inline unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}
// Every earlier block has finished, so there is never anything to wait for.
inline void __nanosleep(unsigned) { fputs("a block waits for ever\n", stderr), abort(); }

template <class A, class B>
inline std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B>
inline std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return std::exchange(*at, *at + value); }
inline unsigned atomicExch(unsigned* at, unsigned value) { return std::exchange(*at, value); }
inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  return std::exchange(*at, *at == expected ? value : *at);
}
inline unsigned atomicMin(unsigned* at, unsigned value) { return std::exchange(*at, min(*at, value)); }
inline unsigned atomicMax(unsigned* at, unsigned value) { return std::exchange(*at, max(*at, value)); }
template <class T>
inline T atomicOr(T* at, T value) { return std::exchange(*at, *at | value); }
template <class T>
inline T __ldcg(const T* at) { return *at; }
inline unsigned __brev(unsigned x) {
  x = (x >> 1 & 0x55555555) | (x & 0x55555555) << 1;
  x = (x >> 2 & 0x33333333) | (x & 0x33333333) << 2;
  return __builtin_bswap32((x >> 4 & 0x0f0f0f0f) | (x & 0x0f0f0f0f) << 4);
}
inline int __clz(unsigned x) { return __builtin_clz(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __ffsll(uint64_t x) { return __builtin_ffsll(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) >> shift % 32;
}
inline unsigned __vadd2(unsigned a, unsigned b) {
  return ((a + b) & 0xffff) | ((a & 0xffff0000) + (b & 0xffff0000));
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned word = 0;
  for (unsigned i = 0; i < 4; ++i)
    word |= (((uint64_t)high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

#include <math.h>  // sin, fmaf and the like, which NVRTC has built in
