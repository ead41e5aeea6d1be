// A short cut for streams that never fall into step, such as flat colour or a fine pattern.
//
// In a repeating stream a wrong guess can stay wrong for ever, and the truth then advances one
// run a round. But such a stream has few states that last, and the random first guesses carry
// each of them past every run in turn. So a slow tile notes each run's entries and exits, and
// then looks the whole chain up. The result is only a better guess: the next round checks it.

constexpr u32 NOTE_FROM_ROUND = 12;
constexpr u32 RECALL_FROM_ROUND = 40;
constexpr u32 RECALL_EVERY = 2;
constexpr u32 MEMO_SLOTS = 16;

struct Memo {
  u32 slots[MEMO_SLOTS];  // exit << 16 | KNOWN | entry
  static constexpr u32 KNOWN = 1 << 15;

  DEVICE void note(u32 entry, u32 exit, u32 round) {
    const u32 fact = exit << 16 | KNOWN | entry;
    u32 slot = 0;
    while (slot < MEMO_SLOTS && slots[slot] && slots[slot] != fact) ++slot;
    slots[slot < MEMO_SLOTS ? slot : round % MEMO_SLOTS] = fact;
  }
};

// Follows `state` through the runs, and replaces each exit that is known for it. A run whose
// exit changes has thereby been given a new entry, so it is decoded again. Called by a whole warp.
DEVICE void recall(const Memo* memos, u32 runs, u32 state, u16* exits) {
  constexpr u32 AHEAD = 8;
  for (u32 first = 0; first < runs; first += AHEAD) {
    u32 facts[AHEAD], guesses[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i) {
      const u32 run = min(first + i, runs - 1);
      facts[i] = memos[run].slots[threadIdx.x % MEMO_SLOTS], guesses[i] = exits[run];
    }
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i) {
      const u32 lanes = __ballot_sync(ALL_LANES, (facts[i] & 0xffff) == (Memo::KNOWN | state));
      state = lanes ? __shfl_sync(ALL_LANES, facts[i], __ffs(lanes) - 1) >> 16 : guesses[i];
      if (threadIdx.x == 0 && first + i < runs) exits[first + i] = state;
    }
  }
}
