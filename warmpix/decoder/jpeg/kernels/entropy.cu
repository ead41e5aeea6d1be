// Huffman decoding, one thread per run, after Weissenberger and Schmidt (arXiv:2111.09219).
//
// 1. Each thread cleans its run into shared memory.
// 2. Each decodes from a guessed state and notes its exit. Runs whose predecessor exits elsewhere
//    than they entered are queued and decoded again, until none is. A wrong start soon falls into
//    step with the true stream, so the queue shrinks fast.
// 3. Prefix sums place each run's blocks and tokens, and a last pass writes them.
// 4. A second prefix sum gives each run the DC values that it starts from.
//
// Unlike the paper, this is one launch. A scan's tiles (thread blocks) pass states and totals
// through Notices. Each word of a Notice is complete in itself, so no fence is needed, and a tile
// waits only for tiles that drew an earlier number and so are running already.

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "tiles wait for each other with __nanosleep, which needs compute capability 7.0"
#endif

// Bounds the time that one file can take, to some tens of milliseconds.
constexpr u32 MAX_ROUNDS = 2048;
// The scouts' notes can put every tile on a wrong chain, and then tiles settle one after another.
// So one that is not proven in good time starts again without them. Time is counted in waits.
constexpr u32 SCOUT_PATIENCE = 64, WAITS_PER_ROUND = 4;

// Notice.link is stage << 30 | exit << 15 | entry. From SETTLED on it states that the tile, so
// entered, so exits. FINAL adds that the entry is the true one.
enum Stage : u32 { SILENT, GUESSING, SETTLED, FINAL };
constexpr u64 POSTED = 1ull << 63;

template <class T>
DEVICE void post(T& word, T value) { *(volatile T*)&word = value; }

DEVICE u32 peek(const u32& word) { return *(const volatile u32*)&word; }

DEVICE u64 await(const u64& word) {
  for (;; __nanosleep(200))
    if (const u64 value = *(const volatile u64*)&word) return value;
}

struct Tile {
  TileWords words;
  u16 sizes[TILE_RUNS];  // cleaned bytes << 1 | has walls
  u8 twins[TILE_RUNS];
  union {
    struct {
      u16 entries[TILE_RUNS], exits[TILE_RUNS];
      u32 counts[TILE_RUNS];  // blocks << 16 | symbols
      u16 queue[TILE_RUNS];   // also the exits of earlier tiles, while the queue is empty
    } sync;                   // named: NVRTC before 12.8 takes no anonymous struct
    u16 dc[MAX_COMPONENTS][TILE_RUNS];
  };
  Step guessing[MAX_MCU_BLOCKS], writing[MAX_MCU_BLOCKS];  // for a period, and for the whole MCU
  u32 queued, number;
};

struct Writer {
  const Scan& scan;
  uint2* quads;     // the image's
  Record* records;  // the scan's
  Shared dc;        // this thread's column of Tile.dc
  u32 token, run, marker, walls;
  u32 block = 0, block_limit = 0;  // blocks from the limit on are padding, and ignored
  uint2 held = {0, 0};
  u32 largest_entry = 0, verdict = ACCEPTED;

  DEVICE void enter_interval(u32 blocks_done) {
    const u32 first = (u32)min((u64)walls * scan.interval, (u64)scan.blocks);
    block = first + blocks_done, block_limit = min(first + scan.interval, scan.blocks);
  }

  DEVICE void emit(u32 value) {
    held.x = __funnelshift_r(held.x, held.y, 16), held.y = __funnelshift_r(held.y, value, 16);
    if (token % 4 == 3) quads[token / 4] = held;
    ++token;
  }

  DEVICE void symbol(u32 zigzag, u32 dc_row, u32 entry, u32 window) {
    const u32 count = entry_value_bits(entry);
    const u32 bits = window << ((entry - count) & 31);
    // A leading 0 marks a negative value, stored as its ones' complement.
    const u32 negative = ~(u32)((i32)bits >> 31);
    const u32 value = __funnelshift_l(bits, negative, count) - negative;
    u32 out = ((entry * 8 - 0x1000) & ~0xfffu) | (value & 0xfff);  // the advance less one, on top
    if (zigzag == 0) out = at_shared<u16>(dc + dc_row) += value;
    if (zigzag == 0 && block < block_limit) records[block] = {token, run};
    if (block < block_limit) largest_entry = max(largest_entry, entry);
    emit(out);
  }

  DEVICE void end_block() { ++block; }

  // The interval's last block must have ended by `bit`.
  DEVICE void check_interval(const Cursor& cursor, u32 bit) {
    if (block < block_limit || (block == block_limit && cursor.zigzag == 0 && cursor.bit > bit))
      verdict = SHORT_SCAN;
  }

  DEVICE void wall(const Cursor& cursor, u32 bit) {
    check_interval(cursor, bit);
    if ((marker++ - walls++) & 7) verdict = BAD_RESTART;
    enter_interval(0);
    run = AFTER_RESTART;
    for (u32 c = 0; c < MAX_COMPONENTS; ++c) at_shared<u16>(dc + c * TILE_RUNS * 2) = 0;
  }
};

// Whether a chain of posted links leads from a FINAL tile, or the scan's start, to this one's entry.
DEVICE bool entry_is_proven(Tile& tile, const Notice* notices, u32 index) {
  const u32 t = threadIdx.x;  // looks t tiles back
  const u32 link = t == 0       ? SETTLED << 30 | tile.sync.entries[0]
                   : t <= index ? peek(notices[index - t].link)
                                : FINAL << 30;
  tile.sync.queue[t] = link >> 15 & STATE_MASK;
  __syncthreads();
  const bool follows = t + 1 < TILE_RUNS && tile.sync.queue[t + 1] == (link & STATE_MASK);
  return __syncthreads_and(link >> 30 == FINAL || (link >> 30 == SETTLED && follows));
}

// Step 2. Returns false if it ran out of time; entries and counts still match each other then.
// Numbers of rounds are for the longest runs, and `pace` of these rounds do as much as one of those.
template <bool SCOUTED>
DEVICE bool settle(Tile& tile, u32 runs, u32 pace, const Walls* walls, Memo* memos,
                   const Coding coding, Notice* notices, u32 index) {
  const u32 t = threadIdx.x;
  const auto announce = [&](Stage stage) {
    if (t == 0)
      post(notices[index].link, stage << 30 | tile.sync.exits[runs - 1] << 15 | tile.sync.entries[0]);
  };
  // Scattered, for memo.cuh; and zero, the truth, for the scan's first run.
  const u32 dice = (index * TILE_RUNS + t) * 0x9e3779b1u, thrown = (dice ^ dice >> 15) * 0x85ebca6bu;
  u32 first_guess = Cursor{thrown >> 27, 0, (thrown >> 8 & 0xffff) % coding.blocks}.packed();
  if (SCOUTED) {
    const u32 fact = t < runs ? memos[t].slots[0] : 0;
    first_guess = fact >> 16 & STATE_MASK;
    tile.sync.entries[t] = STATE_MASK + 1;  // no entry is decoded yet
    tile.sync.exits[t] = fact & STATE_MASK;
  }
  u32 rounds = 0, waits = 0, note_from = NOTE_FROM_ROUND * pace, recall_at = RECALL_FROM_ROUND * pace;
  bool paired = false;
  while (rounds < MAX_ROUNDS * pace) {
    if (SCOUTED && waits + rounds * WAITS_PER_ROUND >= SCOUT_PATIENCE) return false;
    u32 wanted = rounds ? tile.sync.entries[t] : first_guess;
    if (t == 0 && index > 0) {
      if (const u32 link = peek(notices[index - 1].link)) wanted = link >> 15 & STATE_MASK;
    }
    if (!SCOUTED && rounds == TWIN_ROUND * pace && !paired) {
      const u32 twin = tile.twins[t] = find_twin(tile.words, tile.sizes, runs, tile.sync.queue);
      memos[t] = {}, paired = true;
      if (__syncthreads_count(twin != t) >= MANY_TWINS) note_from = rounds, recall_at = rounds + 2;
    }
    if (SCOUTED || rounds >= recall_at) {
      recall(memos[SCOUTED ? t : tile.twins[t]], runs, wanted, tile.sync.entries, tile.sync.exits);
      recall_at = rounds + RECALL_EVERY * pace;
    }
    if (t > 0 && t < runs && (rounds || SCOUTED)) wanted = tile.sync.exits[t - 1];
    const bool stale = t < runs && (!rounds || wanted != tile.sync.entries[t]);
    if (stale) tile.sync.entries[t] = wanted, tile.sync.queue[atomicAdd(&tile.queued, 1)] = t;
    const u32 queued = __syncthreads_count(stale);
    if (!queued) {
      announce(SETTLED);
      if (index == 0 || entry_is_proven(tile, notices, index)) break;
      // A new entry passes from tile to tile, so one that recalls does so right after it.
      if (recall_at <= rounds + RECALL_EVERY * pace) recall_at = rounds + 1;
      __nanosleep(500), ++waits;
      continue;
    }
    if (t == 0) tile.queued = 0;
    if (t < queued) {
      const u32 run = tile.sync.queue[t], size = tile.sizes[run];
      Cursor cursor = Cursor::unpack(tile.sync.entries[run]);
      Counter counter;
      decode_run(tile.words, run, size >> 1, size & 1 ? walls[run] : Walls{0, 0}, coding, cursor,
                 counter);
      tile.sync.exits[run] = cursor.packed();
      tile.sync.counts[run] = counter.blocks << 16 | counter.symbols;
      if (!SCOUTED && rounds >= note_from)
        memos[tile.twins[run]].note(tile.sync.entries[run], cursor.packed(), rounds);
    }
    __syncthreads();
    announce(GUESSING);
    ++rounds;
  }
  announce(FINAL);
  return rounds < MAX_ROUNDS * pace;
}

// Dynamic shared memory: one Lookup for each table of the scan.
KERNEL(TILE_RUNS, 4)
decode_entropy(const u8* upload, const File* files, const Frame* frames, const Amounts* firsts,
               const u16* tile_files, Tickets* tickets, const Codebook* books, const Lookup* lookups,
               Notice* notices, Walls* walls, Memo* memos, uint2* quads, Record* records,
               uint2* dc_bases, u32* verdicts, i64 scouted) {
  __shared__ Tile tile;
  DYNAMIC_SHARED(tables);
  const u32 t = threadIdx.x;
  if (t == 0) tile.number = atomicAdd(&tickets->next, 1), tile.queued = 0;
  __syncthreads();
  const u32 number = tile.number;
  if (number >= tickets->count) return;
  const Site site = Site::of(number, tile_files, firsts, frames);
  const auto& [place, first, frame, scan, index] = site;
  notices += number - index, walls += (u64)number * TILE_RUNS, memos += (u64)number * TILE_RUNS;
  Coding coding = site.load_coding(books, lookups, tables, tile.guessing);
  if (t < scan.mcu_blocks)
    tile.writing[t] = Step::of(scan, coding.lookups, tile.writing, t, scan.mcu_blocks);

  const u32 run_bytes = frame.run_bytes, first_run = scan.begin / run_bytes + index * TILE_RUNS;
  const u32 runs_left = ceil_div(scan.end, run_bytes) - first_run, runs = min(runs_left, TILE_RUNS);
  Cleaned own;
  if (t < runs) {
    const u8* file = upload + files[place].start;
    own = clean_run(file, (first_run + t) * run_bytes, run_bytes, scan.begin, scan.end, tile.words, t);
    tile.sizes[t] = own.size << 1 | own.walls.any();
    if (own.walls.any()) walls[t] = own.walls;
  }
  u32 verdict = own.disordered ? BAD_RESTART : ACCEPTED;
  const u32 pace = MAX_RUN_BYTES / run_bytes;
  if (!(scouted && settle<true>(tile, runs, pace, walls, memos, coding, notices, index)) &&
      !settle<false>(tile, runs, pace, walls, memos, coding, notices, index))
    verdict = SLOW_TO_SYNC;

  const u32 counts = t < runs ? tile.sync.counts[t] : 0, entry = t < runs ? tile.sync.entries[t] : 0;
  const Progress work = {own.walls.count(), counts >> 16, ceil_div(counts & 0xffff, 4)};
  Progress sum;
  Progress before = total_before(work, sum);
  if (t == 0) post(notices[index].counts, POSTED | (u64)sum.walls << 40 | (u64)sum.blocks << 20 | sum.quads);
  before = total_of_tiles<Progress>(index, [&](u32 i) {
    const u64 word = await(notices[i].counts);
    return Progress{(u32)(word >> 40) & 0xfffff, (u32)(word >> 20) & 0xfffff, (u32)word & 0xfffff};
  }).then(before);

  const u32 run = number * TILE_RUNS + t;
  for (u32 c = 0; c < MAX_COMPONENTS; ++c) tile.dc[c][t] = 0;
  if (t < runs && (u64)before.quads + work.quads > scan.quads) verdict = BAD_CODE;
  if (t < runs && verdict == ACCEPTED) {
    Writer writer = {scan, opaque(quads + first.quads),
                     opaque(records + first.blocks + scan.first_record),
                     opaque(shared_address(&tile.dc[0][t])), 4 * (scan.first_quad + before.quads), run,
                     own.first_marker, before.walls};
    writer.enter_interval(before.blocks);
    Cursor cursor = Cursor::unpack(entry);
    // The guesses knew the block only modulo the period. Where the two differ, an earlier tile
    // gave up, and the guess stands: it is the one that the room for tokens was counted with.
    const u32 block = before.blocks % scan.mcu_blocks;
    if (block % scan.period == cursor.block) cursor.block = block;
    coding.steps = tile.writing, coding.blocks = scan.mcu_blocks;
    decode_run(tile.words, t, own.size, own.walls, coding, cursor, writer);
    while (writer.token % 4) writer.emit(PADDING);
    if (t + 1 == runs_left) {
      writer.check_interval(cursor, 0);
      if (writer.block_limit < scan.blocks) writer.verdict = SHORT_SCAN;
    }
    verdict = writer.largest_entry == INVALID_ENTRY ? (u32)BAD_CODE : writer.verdict;
  }
  if (verdict != ACCEPTED) atomicMax(&verdicts[place], verdict);

  const DcSums own_dc = {own.walls.any(), tile.dc[0][t] | (u32)tile.dc[1][t] << 16,
                         tile.dc[2][t] | (u32)tile.dc[3][t] << 16};
  DcSums dc_sum;
  DcSums base = total_before(own_dc, dc_sum);
  if (t == 0) {
    post(notices[index].dc_low, POSTED | (u64)dc_sum.walls << 32 | dc_sum.low);
    post(notices[index].dc_high, POSTED | dc_sum.high);
  }
  base = total_of_tiles<DcSums>(index, [&](u32 i) {
    const u64 low = await(notices[i].dc_low);
    return DcSums{(u32)(low >> 32) & 1, (u32)low, (u32)await(notices[i].dc_high)};
  }).then(base);
  dc_bases[run] = {base.low, base.high};
}
