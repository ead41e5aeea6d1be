// Fills the memos ahead of decode_entropy, for batches that leave most of the GPU idle.
//
// A guess falls into step with the stream's bits quickly, but takes tens of runs to hit on the
// right block of the MCU too. So eight scouts set out from every run, in different blocks.
// After two runs one of them is nearly always right, and what they all note over the next two
// then holds the true chain for `recall` to find.

constexpr u32 SCOUT_PARTS = 8;  // thread blocks per tile, and so scouts per run
constexpr u32 SCOUTED_RUNS = TILE_RUNS / SCOUT_PARTS;
constexpr u32 LEAD_RUNS = 3;  // that a scout decodes before its own
static_assert(MEMO_SLOTS == 2 * SCOUT_PARTS, "a scout notes two runs");

// Dynamic shared memory: one Lookup for each table of the scan.
KERNEL(TILE_RUNS, 4)
scout_runs(const u8* upload, const FileSpan* files, const JpegFrame* frames, const Amounts* firsts,
           const u16* tile_files, const Tickets* tickets, const Codebook* books,
           const Lookup* lookups, RunMemo* memos) {
  __shared__ TileWords words;
  __shared__ RestartMask restarts[LEAD_RUNS + SCOUTED_RUNS];
  __shared__ u32 sizes[LEAD_RUNS + SCOUTED_RUNS];
  __shared__ Step ring[MAX_MCU_BLOCKS];
  DYNAMIC_SHARED(tables);
  const u32 t = threadIdx.x, number = blockIdx.x / SCOUT_PARTS;
  if (number >= tickets->count) return;
  const TileContext context = TileContext::of(number, tile_files, firsts, frames);
  const Scan& scan = context.scan;
  const Coding coding = context.load_coding(books, lookups, tables, ring);

  // Runs are numbered within the scan. Column 0 holds run `base`, which may lie before it.
  const u32 run_bytes = context.frame.run_bytes, first_run = scan.begin / run_bytes;
  const u32 runs = ceil_div(scan.end, run_bytes) - first_run;
  const u32 base = context.index * TILE_RUNS + blockIdx.x % SCOUT_PARTS * SCOUTED_RUNS - LEAD_RUNS;
  if (t < LEAD_RUNS + SCOUTED_RUNS && base + t < runs) {
    const CleanedRun own =
        clean_run(upload + files[context.place].start, (first_run + base + t) * run_bytes,
                  run_bytes, scan.begin, scan.end, words, t);
    sizes[t] = own.size, restarts[t] = own.restarts;
  }
  __syncthreads();

  const u32 scout = t % SCOUT_PARTS, last = t / SCOUT_PARTS + LEAD_RUNS;
  if (base + last >= runs) return;
  memos += (u64)(number - context.index) * TILE_RUNS;
  Cursor cursor = {scout / coding.blocks * 3, 1, (base + last + scout) % coding.blocks};
#pragma unroll 1
  for (u32 column = last - LEAD_RUNS; column <= last; ++column) {
    const u32 run = base + column;
    if (run >= runs) continue;
    if (run == 0) cursor = {};
    const u32 entry = cursor.packed();
    SymbolCounter unused;
    decode_run(words, column, sizes[column], restarts[column], coding, cursor, unused);
    const u32 fact = RunMemo::fact(entry, cursor.packed());
    if (column == last) memos[run].slots[scout] = fact;
    if (column + 1 == last || run + 1 == runs) memos[run].slots[SCOUT_PARTS + scout] = fact;
  }
}
