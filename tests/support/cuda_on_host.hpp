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

namespace fibers {

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 64 << 10, SCHEDULER = MAX_THREADS;
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static void* dynamic_shared;
static void (*body)();
static bool finished[MAX_THREADS];

struct Barrier {
  unsigned members, arrived, generation;
  uint32_t values[2][MAX_THREADS];  // by generation, as the first to leave may arrive again
};
static Barrier block, warps[MAX_THREADS / 32];
static const Barrier* waits_at[MAX_THREADS];
static unsigned waits_for[MAX_THREADS];
static void start();

#if defined(__x86_64__) && defined(__linux__)
// swapcontext makes a system call for every switch, which is fifty times slower.
static void* contexts[MAX_THREADS + 1];
extern "C" void switch_stack(void** from, void* to);
asm(".text\n.hidden switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");
static void go(unsigned from, unsigned to) { switch_stack(&contexts[from], contexts[to]); }
__attribute__((no_sanitize("address"))) static void create(unsigned t) {
  void** top = (void**)(stacks[t] + STACK_BYTES) - 8 * (t % 64);  // spread over the cache's sets
  top[-2] = (void*)start;
  contexts[t] = top - 8;
}
#else
static ucontext_t contexts[MAX_THREADS + 1];
static void go(unsigned from, unsigned to) { swapcontext(&contexts[from], &contexts[to]); }
static void create(unsigned t) {
  getcontext(&contexts[t]);
  contexts[t].uc_stack.ss_sp = stacks[t], contexts[t].uc_stack.ss_size = STACK_BYTES;
  makecontext(&contexts[t], start, 0);
}
#endif

static void open_if_full(Barrier& barrier) {
  if (barrier.arrived && barrier.arrived == barrier.members) barrier.arrived = 0, ++barrier.generation;
}

static void start() {
  body();
  finished[threadIdx.x] = true;
  for (Barrier* barrier : {&block, &warps[threadIdx.x / 32]}) --barrier->members, open_if_full(*barrier);
  go(threadIdx.x, SCHEDULER);
}

// Waits for the barrier's other members, and returns what each of them brought.
static const uint32_t* meet(Barrier& barrier, unsigned place, uint32_t value) {
  const unsigned t = threadIdx.x, generation = barrier.generation;
  barrier.values[generation % 2][place] = value;
  ++barrier.arrived;
  open_if_full(barrier);
  waits_at[t] = &barrier, waits_for[t] = generation;
  go(t, SCHEDULER);
  return barrier.values[generation % 2];
}

static const uint32_t* meet_warp(uint32_t value) {
  return meet(warps[threadIdx.x / 32], threadIdx.x % 32, value);
}

static unsigned thread_count;

static void run_block(unsigned threads) {
  thread_count = block.members = threads;
  for (unsigned t = 0; t < threads; ++t)
    create(t), finished[t] = false, waits_at[t] = nullptr, warps[t / 32].members = 32;
  // Alternate the order, so that a missing barrier is not hidden by one that happens to suit.
  static bool backwards;
  while (block.members) {
    bool moved = false;
    backwards = !backwards;
    for (unsigned i = 0; i < threads; ++i) {
      const unsigned t = backwards ? threads - 1 - i : i;
      if (finished[t] || (waits_at[t] && waits_at[t]->generation == waits_for[t])) continue;
      threadIdx.x = t, moved = true;
      go(SCHEDULER, t);
    }
    if (!moved) fputs("threads wait at different barriers\n", stderr), abort();
  }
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

inline void __syncthreads() { fibers::meet(fibers::block, threadIdx.x, 0); }
inline unsigned __syncthreads_count(bool vote) {
  static unsigned counted = ~0u, total;
  const unsigned generation = fibers::block.generation;
  const uint32_t* votes = fibers::meet(fibers::block, threadIdx.x, vote);
  if (counted != generation) {
    counted = generation, total = 0;
    for (unsigned t = 0; t < fibers::thread_count; ++t) total += votes[t];
  }
  return total;
}
inline bool __syncthreads_and(bool vote) { return __syncthreads_count(!vote) == 0; }
inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint32_t* votes = fibers::meet_warp(vote);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}
inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  return fibers::meet_warp(value)[lane % 32];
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
inline unsigned atomicMax(unsigned* at, unsigned value) { return std::exchange(*at, max(*at, value)); }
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
