// Sets a batch up on the device, so that the host's work does not grow with the images' sizes:
// builds the lookup tables, tells each later thread block whose image it works on, and clears
// the words that they signal through.

constexpr u32 PREPARE_THREADS = 256;
constexpr u32 PREPARE_PARTS = 4;  // thread blocks per image

DEVICE void build_table(const TableSource source, Codebook& book_out, Lookup& lookup) {
  __shared__ Codebook book;
  const u32 t = threadIdx.x;
  u32 symbols = 0, space = 0, own_length = 0;
  for (u32 i = 0; i < 16; ++i) {
    const u32 count = source.counts[i];
    if (t == i) book.offset[i] = (i32)symbols - (i32)(space >> (15 - i));
    if (t - symbols < count) own_length = i + 1;
    symbols += count, space += count << (15 - i);
    if (t == i) book.limit[i] = space;
  }
  book.entries[t] =
      own_length ? make_entry(own_length, source.counts[16 + t], source.is_dc) : INVALID_ENTRY;
  __syncthreads();
  if (t < sizeof(Codebook) / 16) ((uint4*)&book_out)[t] = ((const uint4*)&book)[t];
  for (u32 i = t; i < TABLE_ENTRIES; i += PREPARE_THREADS) {
    const bool coarse = i < COARSE_ENTRIES;
    const u32 bits16 = coarse ? i << 6 : i - COARSE_ENTRIES + FINE_START;
    const bool too_long = coarse && bits16 >= book.limit[9] && bits16 < book.limit[15];
    lookup.entries[i] = too_long ? 0 : search_codebook(book, bits16);
  }
  __syncthreads();
}

KERNEL(PREPARE_THREADS)
prepare(const Job* host_jobs, const Frame* frames, Job* jobs, u32* verdicts, u32* next_tile,
        Codebook* books, Lookup* lookups, Notice* notices, u16* tile_jobs, u16* group_jobs,
        u16* patch_jobs) {
  __shared__ Job job;
  const u32 index = blockIdx.x / PREPARE_PARTS, part = blockIdx.x % PREPARE_PARTS;
  const u32 t = part * PREPARE_THREADS + threadIdx.x, stride = PREPARE_PARTS * PREPARE_THREADS;
  if (threadIdx.x < sizeof(Job) / 8)
    ((u64*)&job)[threadIdx.x] = ((const u64*)(host_jobs + index))[threadIdx.x];
  __syncthreads();
  if (t == 0) jobs[index] = job, verdicts[index] = ACCEPTED;
  if (t == 0 && index == 0) *next_tile = 0;
  const Frame& frame = frames[job.file];
  const Amounts amounts = frame.amounts, first = job.first;
  for (u32 i = t; i < amounts.tiles; i += stride)
    tile_jobs[first.tiles + i] = index, notices[first.tiles + i] = {};
  for (u32 i = t; i < amounts.groups; i += stride) group_jobs[first.groups + i] = index;
  for (u32 i = t; i < amounts.patches; i += stride) patch_jobs[first.patches + i] = index;
  for (u32 i = part; i < amounts.tables; i += PREPARE_PARTS)
    build_table(frame.tables[i], books[first.tables + i], lookups[first.tables + i]);
}
