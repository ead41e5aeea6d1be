// Inflates each file's zlib stream. One thread block per file, which takes its deflate blocks in order.
//
// A window of the stream is copied to shared memory, and each thread gets a piece of it. Thread 0
// starts on a token and the others on a guess. Huffman codes fall into step by themselves, so most
// threads end on a true token all the same. A thread decodes again if its predecessor ended elsewhere
// than it began, until none did. A prefix sum of their bytes then tells where each one's tokens
// belong, and they are decoded once more into cells. matches.cuh turns each span of cells into bytes.
//
// Only a stream that zlib reads to its end without an error, and that has just the image's size, is
// accepted. Every branch that leads to a barrier depends only on values that all threads share.

constexpr u32 LEAST_PIECE_WORDS = 3;  // longer than any token
constexpr u32 MOST_PIECE_WORDS = 15;  // with the rest, within Turing's 64 KiB of shared memory
// The longest header of a block has 2,286 bits. It starts up to 31 bits into the window, the last
// token may reach 48 bits past its piece, and `peek` reads 64.
constexpr u32 SLACK_WORDS = 80;
constexpr u32 WINDOW_BYTES = 4 * (MOST_PIECE_WORDS * INFLATE_THREADS + SLACK_WORDS);
constexpr u32 NO_EVENT = 0xffffffff;

struct InflateShared {
  Codes codes;
  u16 tile[TILE_CELLS];
  u32 exits[INFLATE_THREADS], warp_bytes[INFLATE_THREADS / WARP];
  u32 first_event[2];  // of even and odd rounds: twice a thread's number, plus 1 unless it is stale
  u32 window_end, ending, plain_sum, weighted_sum;
};

static_assert(sizeof(InflateShared) + WINDOW_BYTES <= 64 * 1024, "too much for Turing");

// A thread's tokens: the bit of the first, and the inflated bytes [out, end) that they give.
struct Piece {
  u32 at, out, end;
};

struct Inflater {
  InflateShared& shared;
  u32* window;
  const u8* stream;
  u16* cells;
  u8* raw;
  u32 stream_bytes, size;
  i32 allowed;  // what is left of the allowance
  u32 position = 16, written = 0, resolved = 0;  // in bits; bytes that have cells; bytes in `raw`
  AdlerSums sums = {};

  DEVICE void load_window(u32 words) {
    const u32 t = threadIdx.x, first = position / 32, stream_words = ceil_div(stream_bytes, 4);
    __syncthreads();
    for (u32 i = t; i < words * INFLATE_THREADS + SLACK_WORDS; i += INFLATE_THREADS)
      window[i] = first + i < stream_words ? ((const u32*)stream)[first + i] : 0;
    if (t < 2) shared.first_event[t] = NO_EVENT;
    __syncthreads();
    allowed -= WINDOW_COST;
  }

  // Finds each thread's tokens from bit `start` on, up to the end of the deflate block or of the
  // window. Leaves that end and its kind in shared memory. Returns the bytes of all the tokens.
  DEVICE u32 synchronise(u32 start, u32 words, Piece& piece) {
    const u32 t = threadIdx.x, lane = t % WARP, limit = start + (t + 1) * words * 32;
    u32 entry = limit - words * 32, bytes = 0, stop_at = 0, event = 0;
    Kind stop = LITERAL;
    bool stale = true;
    // After round r, threads 0 to r are right. It ends when none is stale before the first stop.
    for (u32 round = 0; round < INFLATE_THREADS && event % 2 == 0; ++round) {
      if ((allowed -= words) < 0) return 0;
      if (stale) {
        u32 at = entry;
        bytes = 0, stop = LITERAL;
        while (at < limit) {  // goes on after a stop, which may be a false one
          const Token token = shared.codes.take_token(window, at);
          if (!stop && token.kind >= END_OF_BLOCK) stop = token.kind, stop_at = at;
          if (!stop) bytes += token.bytes;
        }
        shared.exits[t] = at;
      }
      __syncthreads();
      stale = t > 0 && shared.exits[t - 1] != entry;
      if (stale) entry = shared.exits[t - 1];
      const u32 events = __ballot_sync(ALL_LANES, stale || stop);
      if (lane + 1 == __ffs(events)) atomicMin(&shared.first_event[round % 2], 2 * t + !stale);
      if (t == 0) shared.first_event[(round + 1) % 2] = NO_EVENT;
      __syncthreads();
      event = shared.first_event[round % 2];
    }
    const u32 last = min(event / 2, INFLATE_THREADS - 1);
    if (t > last) bytes = 0;
    if (t == last) shared.window_end = stop ? stop_at : shared.exits[t], shared.ending = stop;

    u32 sum = bytes, total = 0;
    for (u32 step = 1; step < WARP; step *= 2) {
      const u32 below = __shfl_up_sync(ALL_LANES, sum, step);
      if (lane >= step) sum += below;
    }
    if (lane == WARP - 1) shared.warp_bytes[t / WARP] = sum;
    __syncthreads();
    for (u32 warp = 0; warp < INFLATE_THREADS / WARP; ++warp) {
      total += shared.warp_bytes[warp];
      if (warp < t / WARP) sum += shared.warp_bytes[warp];
    }
    piece = {entry, written + sum - bytes, written + sum};
    return total;
  }

  // Writes the cells of `count` more bytes, from `stored` or else from the pieces, and resolves each
  // span that they complete. Returns false if a match points before the start.
  DEVICE bool produce(u32 count, const u8* stored, Piece piece) {
    const u32 goal = written + count;
    Token token = {};  // what is left of one
    bool too_far = false;
    while (written < goal) {
      const u32 reach = min(goal, resolved + SPAN_CELLS);
      if (stored) {
        for (u32 i = threadIdx.x; i < reach - written; i += INFLATE_THREADS)
          cells[written - resolved + i] = LITERAL_CELL | stored[i];
        stored += reach - written;
      }
      while (piece.out < min(piece.end, reach)) {
        if (!token.bytes) token = shared.codes.take_token(window, piece.at);
        too_far |= token.cell < LITERAL_CELL && token.cell > piece.out;
        cells[piece.out - resolved] = token.cell;
        const u32 bytes = min(token.bytes, STRETCH_CELLS - piece.out % STRETCH_CELLS);
        piece.out += bytes, token.bytes -= bytes;
      }
      if (__syncthreads_count(too_far)) return false;
      written = reach;
      if (written == min(size, resolved + SPAN_CELLS)) {
        resolve_matches(cells, raw, resolved, written, shared.tile, sums);
        resolved = written;
      }
    }
    return true;
  }

  DEVICE Status read_blocks() {
    const u32 stream_bits = 8 * stream_bytes;
    u32 block_start = 0, expected = stream_bits;  // bits: a little more than the last block had
    bool in_block = false, is_last = false;
    while (in_block || !is_last) {  // each turn uses some of the allowance
      if (allowed < 0) return SLOW_TO_INFLATE;
      if (!in_block) block_start = position;
      // The pieces are sized to hold the rest of the block. An odd size spreads them over the banks.
      const u32 used = position - block_start;
      const u32 guess = min(used < expected ? expected - used : used, stream_bits - position);
      const u32 words = min(max(guess / (32 * INFLATE_THREADS) + 1, LEAST_PIECE_WORDS) | 1, MOST_PIECE_WORDS);
      load_window(words);
      const u32 origin = position & ~31u;
      u32 at = position % 32, count = 0;
      const u8* stored = nullptr;
      Piece piece = {};
      if (!in_block) {
        const u32 head = peek(window, at), type = head >> 1 & 3;
        is_last = head & 1, at += 3;
        if (type == 3) return BAD_DEFLATE;
        if (type == 0) {
          at = (at + 7) & ~7u;
          const u32 lengths = peek(window, at), first = (origin + at) / 8 + 4;
          count = lengths & 0xffff, stored = stream + first, position = 8 * (first + count);
          if (count != ~lengths >> 16) return BAD_DEFLATE;
        } else {
          at = shared.codes.read(type == 1, window, at);
          if (!at) return BAD_DEFLATE;
          in_block = true, allowed -= TABLE_COST;
        }
      }
      if (in_block) {
        count = synchronise(at, words, piece);
        if (allowed < 0) return SLOW_TO_INFLATE;
        if (shared.ending == NO_SYMBOL) return BAD_DEFLATE;
        position = origin + shared.window_end;
        if (shared.ending == END_OF_BLOCK) in_block = false, expected = (position - block_start) / 8 * 9;
      }
      if (position > stream_bits) return CUT_SHORT;
      if (count > size - written) return WRONG_SIZE;
      if (!produce(count, stored, piece)) return BAD_DEFLATE;
    }
    return written == size ? ACCEPTED : WRONG_SIZE;
  }

  DEVICE Status read() {
    const Bytes all = {stream, stream_bytes};
    if (stream_bytes < 2) return CUT_SHORT;
    // Deflate, a window of up to 32 KiB, and no preset dictionary.
    if ((all.be16(0) & 0x8f20) != 0x0800 || all.be16(0) % 31) return BAD_DEFLATE;
    if (threadIdx.x == 0) shared.plain_sum = shared.weighted_sum = 0;
    if (const Status status = read_blocks()) return status;
    atomicAdd(&shared.plain_sum, sums.plain), atomicAdd(&shared.weighted_sum, sums.weighted);
    __syncthreads();
    const u32 trailer = ceil_div(position, 8);
    if (trailer + 4 > stream_bytes) return CUT_SHORT;
    return all.be32(trailer) == adler_of(size, shared.plain_sum, shared.weighted_sum) ? ACCEPTED : BAD_CHECKSUM;
  }
};

KERNEL(INFLATE_THREADS, 2)
inflate(PngJob* jobs, i64 count, u32* statuses, u32* ended, u32* flag) {
  DYNAMIC_SHARED(window);
  __shared__ InflateShared shared;
  PngJob& job = jobs[blockIdx.x];
  Inflater inflater = {shared, (u32*)window, job.stream, job.cells, job.raw,
                       job.frame.stream_bytes, job.frame.raw_bytes, (i32)allowance(job.frame)};
  const Status status = inflater.read();
  if (threadIdx.x) return;
  statuses[blockIdx.x] = status, job.inflated = !status;
  note_end(ended, count, flag);
}
