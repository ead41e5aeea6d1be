// Joins each file's IDAT chunks into one stream, and clears its cells. One thread block per file.
// The header pass has checked that the chunks follow each other, and has added up their lengths.

constexpr u32 JOIN_THREADS = 256;
constexpr u32 JOIN_BATCH = 16;  // loads that a thread has under way

KERNEL(JOIN_THREADS)
join_chunks(const u8* upload, const PngJob* jobs) {
  const PngJob& job = jobs[blockIdx.x];
  const u32 t = threadIdx.x, total = job.frame.stream_bytes;
  const u8* chunk = upload + job.frame.first_data;
  u8* stream = job.stream;
  for (u32 joined = 0; joined < total;) {
    const u32 size = Bytes{chunk, 4}.be32(0);
    for (u32 first = t; first < size; first += JOIN_BATCH * JOIN_THREADS) {
      u8 bytes[JOIN_BATCH];
#pragma unroll
      for (u32 k = 0; k < JOIN_BATCH; ++k) bytes[k] = chunk[8 + min(first + k * JOIN_THREADS, size - 1)];
#pragma unroll
      for (u32 k = 0; k < JOIN_BATCH; ++k)
        if (first + k * JOIN_THREADS < size) stream[joined + first + k * JOIN_THREADS] = bytes[k];
    }
    joined += size, chunk += size + 12;
  }
  if (t < (0 - total) % 4) stream[total + t] = 0;
  u32* pairs = (u32*)job.cells;
  const u32 count = ceil_div(min(job.frame.raw_bytes, SPAN_CELLS), 2);
  for (u32 i = t; i < count; i += JOIN_THREADS) pairs[i] = 0;
}
