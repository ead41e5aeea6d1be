// A short cut for streams that never fall into step, such as flat colour or a fine pattern.
//
// In a repeating stream a wrong guess can stay wrong for ever, and the truth then advances one
// run a round. But such a stream has few states that last, and the random first guesses carry
// each of them past every run in turn. So a slow tile notes each run's entries and exits, and
// then looks the whole chain up. The result is only a better guess: the next round checks it.
//
// Runs with the same bytes are twins, and share their notes. Where there are many, as in any flat
// area, two rounds tell all; elsewhere it takes some tens.

constexpr u32 TWIN_ROUND = 6;
constexpr u32 MANY_TWINS = 8;
constexpr u32 NOTE_FROM_ROUND = 12;
constexpr u32 RECALL_FROM_ROUND = 40;
constexpr u32 RECALL_EVERY = 2;
constexpr u32 MEMO_SLOTS = 16;

struct Memo {
  u32 slots[MEMO_SLOTS];  // exit << 16 | KNOWN | entry
  static constexpr u32 KNOWN = 1 << 15;

  DEVICE void note(u32 entry, u32 exit, u32 round) {
    const u32 fact = exit << 16 | KNOWN | entry;
    for (u32 slot = 0; slot < MEMO_SLOTS; ++slot)
      if (const u32 there = atomicCAS(&slots[slot], 0, fact); !there || there == fact) return;
    atomicExch(&slots[round % MEMO_SLOTS], fact);
  }
};

// One of this thread's run's twins, the same for all of them; or the run itself. Called by a
// whole thread block, with `table` free for use. Twins must decode alike from every entry, so
// their sizes and look-aheads match too, and they have no walls.
DEVICE u32 find_twin(const TileWords& words, const u16* sizes, u32 runs, u16* table) {
  const u32 t = threadIdx.x;
  u32 hash = 0;
  if (t < runs) {
    for (u32 w = 0; w < RUN_WORDS; ++w) hash = (hash + words[w][t]) * 0x9e3779b1u;
    hash = (hash >> 16) % TILE_RUNS;
    table[hash] = t;
  }
  __syncthreads();
  if (t >= runs) return t;
  const u32 twin = table[hash];
  u32 differences = (sizes[t] ^ sizes[twin]) | (sizes[t] & 1);
  for (u32 w = 0; w < RUN_WORDS; ++w) differences |= words[w][t] ^ words[w][twin];
  return differences ? t : twin;
}

// Follows `state` through the runs, and replaces each exit that is known for it. A run whose
// exit changes has thereby been given a new entry, so it is decoded again. Called by a whole warp.
DEVICE void recall(const volatile Memo* memos, const u8* twins, u32 runs, u32 state, u16* exits) {
  constexpr u32 AHEAD = 8;
  for (u32 first = 0; first < runs; first += AHEAD) {
    u32 facts[AHEAD], guesses[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i) {
      const u32 run = min(first + i, runs - 1);
      facts[i] = memos[twins[run]].slots[threadIdx.x % MEMO_SLOTS], guesses[i] = exits[run];
    }
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i) {
      const u32 lanes = __ballot_sync(ALL_LANES, (facts[i] & 0xffff) == (Memo::KNOWN | state));
      state = lanes ? __shfl_sync(ALL_LANES, facts[i], __ffs(lanes) - 1) >> 16 : guesses[i];
      if (threadIdx.x == 0 && first + i < runs) exits[first + i] = state;
    }
  }
}
