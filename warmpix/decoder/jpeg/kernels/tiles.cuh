// How a thread block finds its tile's scan, and gets ready to decode it.

struct Site {
  u32 place;  // of the file
  const Amounts& first;
  const Frame& frame;
  const Scan& scan;
  u32 index;  // among the scan's tiles

  static DEVICE Site of(u32 number, const u16* tile_files, const Amounts* firsts, const Frame* frames) {
    const u32 place = tile_files[number];
    const Amounts& first = firsts[place];
    const Frame& frame = frames[place];
    u32 scan_index = frame.scan_count - 1;
    while (frame.scans[scan_index].first_tile > number - first.tiles) --scan_index;
    const Scan& scan = frame.scans[scan_index];
    return {place, first, frame, scan, number - first.tiles - scan.first_tile};
  }

  // Copies the scan's lookups to `tables`, and makes `ring` one period. Called by a whole thread
  // block; the result is valid after its next barrier.
  DEVICE Coding load_coding(const Codebook* books, const Lookup* lookups, uint4* tables, Step* ring) const {
    const u32 t = threadIdx.x, first_table = first.tables + scan.first_table;
    for (u32 i = t, n = scan.tables * (sizeof(Lookup) / 16); i < n; i += TILE_RUNS)
      tables[i] = ((const uint4*)(lookups + first_table))[i];
    const bool needs_search = __syncthreads_count(t < scan.tables && books[first_table + t].needs_search());
    if (t < scan.mcu_blocks) ring[t] = Step::of(scan, (const Lookup*)tables, ring, t, scan.period);
    return {(const Lookup*)tables, ring, scan.period, books + first_table, needs_search};
  }
};

// A sink for decode_run.
struct Counter {
  u32 symbols = 0, blocks = 0;

  DEVICE void symbol(u32, u32, u32, u32) { ++symbols; }
  DEVICE void end_block() { ++blocks; }
  DEVICE void wall(const Cursor&, u32) { blocks = 0; }
};
