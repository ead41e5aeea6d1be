// Deflate's Huffman codes (RFC 1951), in shared memory, and the reading of one token.

constexpr u32 INFLATE_THREADS = 512;

// A cell stands for one inflated byte. It is LITERAL_CELL | byte, or the distance of the match that
// starts there, 1 to 32,768, or 0 within a match.
constexpr u32 LITERAL_CELL = 0xff00;

enum Kind : u32 { LITERAL, MATCH, END_OF_BLOCK, NO_SYMBOL };
enum Alphabet : u32 { CODE_LENGTHS, SYMBOLS, DISTANCES };

// A table's entry has the code's length in bits 0-3, the number of extra bits in 4-7, the kind in
// 8-9, and in 16-31 the value to which the extra bits are added. This gives all but the length.
DEVICE u32 entry_of(Alphabet alphabet, u32 symbol) {
  if (alphabet == CODE_LENGTHS)
    return symbol << 16 | (symbol < 16 ? 0 : symbol == 16 ? 2 : symbol == 17 ? 3 : 7) << 4;
  if (alphabet == DISTANCES) {
    if (symbol >= 30) return NO_SYMBOL << 8;
    const u32 extra = symbol < 4 ? 0 : symbol / 2 - 1;
    return (symbol < 4 ? symbol + 1 : 1 + ((2 + symbol % 2) << extra)) << 16 | MATCH << 8 | extra << 4;
  }
  if (symbol < 256) return symbol << 16;
  if (symbol == 256) return END_OF_BLOCK << 8;
  if (symbol > 285) return NO_SYMBOL << 8;
  const u32 n = symbol - 257, extra = n < 8 || n == 28 ? 0 : n / 4 - 1;
  return (n < 8 ? n + 3 : n == 28 ? 258 : 3 + ((4 + n % 4) << extra)) << 16 | MATCH << 8 | extra << 4;
}

DEVICE Kind kind_of(u32 entry) { return Kind(entry >> 8 & 3); }

// A canonical code of up to COUNT symbols, with a direct table for codes of up to BITS bits.
template <Alphabet ALPHABET, u32 COUNT, u32 BITS>
struct Code {
  u32 direct[1 << BITS], sorted[COUNT];
  // By length: the number of codes, the first one's place in `sorted`, that place less the code, and
  // the end of all codes so far, as a number of 15 bits.
  u32 count[16], first[16], offset[16], limit[16];

  // The entry of a code of FROM to TO bits, or 0 if there is none.
  template <u32 FROM, u32 TO>
  DEVICE u32 search(u32 bits) const {
    const u32 code = __brev(bits) >> 17;
    u32 length = FROM;
#pragma unroll
    for (u32 k = FROM; k <= TO; ++k) length += code >= limit[k];
    return length > TO ? 0 : sorted[offset[length] + (code >> (15 - length))];
  }

  DEVICE u32 find(u32 bits) const {
    u32 entry = direct[bits & ((1 << BITS) - 1)];
    if (!entry) entry = search<BITS + 1, 15>(bits);
    return entry ? entry : NO_SYMBOL << 8 | 1;
  }

  // Called by the whole thread block; its first barrier publishes `lengths`. As in zlib, a code must
  // be complete, unless it is for symbols or distances and has no more than one code, of one bit.
  DEVICE bool build(const u8* lengths, u32 symbols) {
    const u32 t = threadIdx.x;
    if (t < 16) count[t] = 0;
    __syncthreads();
    const u32 length = t < symbols ? lengths[t] : 0;
    if (length) atomicAdd(&count[length], 1u);
    __syncthreads();
    bool bad = false;
    if (t == 0) {
      u32 code = 0, place = 0;
#pragma unroll 1
      for (u32 k = 1; k < 16; ++k) {
        first[k] = place, offset[k] = place - code;
        place += count[k], code += count[k];
        limit[k] = code << (15 - k), code *= 2;
      }
      bad = limit[15] != 1 << 15 && !(ALPHABET != CODE_LENGTHS && place <= 1 && place == count[1]);
    }
    if (__syncthreads_count(bad)) return false;
    if (length) {
      u32 rank = 0;
      for (u32 before = 0; before < t; ++before) rank += lengths[before] == length;
      sorted[first[length] + rank] = entry_of(ALPHABET, t) | length;
    }
    __syncthreads();
#pragma unroll 1
    for (u32 i = t; i < 1 << BITS; i += INFLATE_THREADS) direct[i] = search<1, BITS>(i);
    __syncthreads();
    return true;
  }
};

// The 32 bits from bit `at` on.
DEVICE u32 peek(const u32* window, u32 at) {
  return __funnelshift_r(window[at / 32], window[at / 32 + 1], at % 32);
}

// The value of the code with which `bits` begin. Moves `at` past it and its extra bits.
DEVICE u32 take_value(u32 entry, u32 bits, u32& at) {
  const u32 length = entry & 15, extra = entry >> 4 & 15;
  at += length + extra;
  return (entry >> 16) + (bits >> length & ((1u << extra) - 1));
}

struct Token {
  Kind kind;
  u32 bytes, cell;
};

struct Codes {
  Code<SYMBOLS, 288, 11> symbols;
  Code<DISTANCES, 32, 9> distances;
  Code<CODE_LENGTHS, 19, 7> code_lengths;
  u8 lengths[288 + 32];
  u32 header_end;

  // Takes 1 to 48 bits, whatever they are.
  DEVICE Token take_token(const u32* window, u32& at) const {
    u32 bits = peek(window, at), entry = symbols.find(bits);
    const u32 value = take_value(entry, bits, at);
    if (kind_of(entry) != MATCH) return {kind_of(entry), 1, LITERAL_CELL | value};
    bits = peek(window, at), entry = distances.find(bits);
    return {kind_of(entry), value, take_value(entry, bits, at)};
  }

  // Called by one thread. Returns the bit after the lengths, or 0 if they are wrong.
  DEVICE u32 read_lengths(const u32* window, u32 at, u32 count) {
    u32 previous = 0;
    for (u32 i = 0; i < count;) {
      const u32 bits = peek(window, at), entry = code_lengths.direct[bits & 127], symbol = entry >> 16;
      const u32 extra = take_value(entry, bits, at) - symbol;
      if (symbol < 16) {
        lengths[i++] = previous = symbol;
        continue;
      }
      const u32 end = i + extra + (symbol == 18 ? 11 : 3);
      if (end > count || (symbol == 16 && i == 0)) return 0;
      if (symbol != 16) previous = 0;
#pragma unroll 1
      while (i < end) lengths[i++] = previous;
    }
    return lengths[256] ? at : 0;
  }

  // Builds a deflate block's codes from what follows its first three bits. Called by the whole
  // thread block. Returns the bit of the first token, or 0 if zlib would refuse the codes.
  DEVICE u32 read(bool fixed, const u32* window, u32 at) {
    const u32 t = threadIdx.x;
    u32 symbol_count = 288, distance_count = 32;
    if (fixed) {
      if (t < 288 + 32) lengths[t] = t < 144 ? 8 : t < 256 ? 9 : t < 280 ? 7 : t < 288 ? 8 : 5;
    } else {
      const u32 head = peek(window, at), given = 4 + (head >> 10 & 15);
      symbol_count = 257 + (head & 31), distance_count = 1 + (head >> 5 & 31);
      if (symbol_count > 286 || distance_count > 30) return 0;
      if (t < 19) {  // the order is 16 17 18 0 8 7 9 6 10 5 11 4 12 3 13 2 14 1 15
        const u32 symbol = t < 3 ? 16 + t : t == 3 ? 0 : t % 2 ? 7 - (t - 5) / 2 : 6 + t / 2;
        lengths[symbol] = t < given ? peek(window, at + 14 + 3 * t) & 7 : 0;
      }
      if (!code_lengths.build(lengths, 19)) return 0;
      if (t == 0) header_end = read_lengths(window, at + 14 + 3 * given, symbol_count + distance_count);
      __syncthreads();
      at = header_end;
      if (!at) return 0;
    }
    const bool built = symbols.build(lengths, symbol_count) &&
                       distances.build(lengths + symbol_count, distance_count);
    return built ? at : 0;
  }
};
