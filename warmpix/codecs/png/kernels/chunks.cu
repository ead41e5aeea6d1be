// Walks each file's chunks and describes its frame. One warp per file: all lanes follow the same
// path and share the checksums, and lane 0 alone writes.
//
// It accepts a file only if Pillow would read it the same way. Like Pillow, it checks the CRCs of
// the chunks before the image data, and no others. Every later stage relies on the bounds checked here.

// The group's other files wait for this kernel, so these bound its time.
constexpr u32 MOST_CHUNKS = 1 << 16;
constexpr u32 MOST_OTHER_CHUNKS = 1024;  // than IDAT; each takes far longer
constexpr u32 MOST_METADATA = 4 << 20;   // bytes before the image data, and of XMP
// These keep offsets within 32 bits, also where they count bits.
constexpr u32 MOST_RAW = 1 << 30;
constexpr u32 MOST_STREAM = 1 << 28;

constexpr u32 CHUNK_FRAME = 12;  // length, type and CRC

DEVICE constexpr u32 type_of(const char (&name)[5]) {
  return name[0] << 24 | name[1] << 16 | name[2] << 8 | name[3];
}

DEVICE bool is_letters(u32 type) {
  bool letters = true;
  for (u32 shift = 0; shift < 32; shift += 8) letters &= ((type >> shift & 255) | 32) - 'a' < 26;
  return letters;
}

struct ChunkWalk {
  const u8* upload;
  Bytes file;
  bool blends;  // there is a background
  PngFrame frame = {};
  Metadata metadata;
  bool transparent = false, past_data = false;

  DEVICE bool read_header(Bytes body) {
    if (body.size != 13 || body.at[10] || body.at[11] || body.at[12] > 1) return false;
    frame.width = body.be32(0), frame.height = body.be32(4);
    const u32 depth = frame.depth = body.at[8], colour = frame.colour = body.at[9];
    frame.interlaced = body.at[12], frame.key = NO_KEY;
    const u32 depths = colour == 0 ? 31 : colour == 3 ? 15 : colour == 2 || colour == 4 || colour == 6 ? 24 : 0;
    return (depth & depths) && !(depth & (depth - 1)) && (i32)frame.width > 0 && (i32)frame.height > 0;
  }

  DEVICE bool read_palette(Bytes body) {
    if (!(frame.colour & HAS_PALETTE)) return true;
    if (frame.first_data || frame.palette_count || body.size % 3 || body.size - 1 >= 768) return false;
    frame.palette_at = body.at - upload, frame.palette_count = body.size / 3;
    return true;
  }

  DEVICE bool read_alphas(Bytes body) {
    if (body.size - 1 >= frame.palette_count) return false;
    frame.alphas_at = body.at - upload, frame.alpha_count = body.size;
    if (!blends || body.at[body.size - 1] != '\n') return true;
    // Pillow's pattern for "one clear entry, and the rest opaque" overlooks a last byte of 10.
    u32 clear = 0, opaque = 0;
    for (u32 i = 0; i < body.size; ++i) clear += body.at[i] == 0, opaque += body.at[i] == 255;
    return clear != 1 || opaque != body.size - 2;
  }

  // But for deep grey, Pillow compares the key's low bytes with the pixel after it is made 8 bits.
  DEVICE bool read_transparency(Bytes body) {
    if (frame.colour & HAS_ALPHA) return true;
    if (frame.first_data || transparent) return false;
    transparent = true;
    if (frame.colour & HAS_PALETTE) return read_alphas(body);
    if (body.size != (frame.colour ? 6 : 2)) return false;
    if (frame.colour) frame.key = body.at[1] | body.at[3] << 8 | body.at[5] << 16;
    else frame.key = frame.depth == 16 ? body.be16(0) : body.at[1] * 0x010101;
    return !(blends && frame.depth == 1 && body.be16(0));  // Pillow's versions differ on it
  }

  DEVICE bool read_chunk(u32 type, Bytes body) {
    Packing packing = PLAIN;
    switch (type) {
      case type_of("PLTE"): return read_palette(body);
      case type_of("tRNS"): return read_transparency(body);
      case type_of("eXIf"): return metadata.read_exif(body), true;
      case type_of("gAMA"): return body.size == 4;
      case type_of("cHRM"): return body.size == 32;
      case type_of("sRGB"): return body.size == 1;
      case type_of("pHYs"): return body.size == 9;
      case type_of("IHDR"):
      case type_of("DDAT"): return false;  // Pillow takes the second for image data
      case type_of("iCCP"):
      case type_of("zTXt"): packing = DEFLATED; break;
      case type_of("iTXt"): packing = INTERNATIONAL; break;
      case type_of("tEXt"): break;
      default: return is_letters(type);
    }
    return metadata.read_text(packing, body);
  }

  DEVICE Status read(const u32* crc_table) {
    if (!file.starts_with("\x89PNG\r\n\x1a\n")) return NOT_PNG;
    for (u32 at = 8, number = 0, others = 0; number < MOST_CHUNKS; ++number) {
      if (file.size - at < CHUNK_FRAME) return CUT_SHORT;
      const u32 size = file.be32(at), type = file.be32(at + 4);
      if (size > file.size - at - CHUNK_FRAME) return CUT_SHORT;
      const Bytes body = {file.at + at + 8, size};
      if (number == 0 && !(type == type_of("IHDR") && read_header(body))) return ODD_CHUNK;
      if (type == type_of("IEND")) return frame.first_data ? ACCEPTED : ODD_CHUNK;
      if (type == type_of("acTL") || type == type_of("fcTL") || type == type_of("fdAT")) return ANIMATED;
      if (type == type_of("IDAT")) {
        if (past_data || ((frame.colour & HAS_PALETTE) && !frame.palette_count)) return ODD_CHUNK;
        if (!frame.first_data) frame.first_data = file.at + at - upload;
        frame.stream_bytes += size;
      } else {
        past_data = frame.first_data != 0;
        if (++others > MOST_OTHER_CHUNKS || (!past_data && at + size > MOST_METADATA)) return LARGE_METADATA;
        if (!past_data && crc_of({body.at - 4, size + 4}, crc_table) != body.be32(size)) return BAD_CHECKSUM;
        if (number && !read_chunk(type, body)) return ODD_CHUNK;
        if (metadata.unpacked > MOST_TEXT || metadata.xmp.size > MOST_METADATA) return LARGE_METADATA;
      }
      at += size + CHUNK_FRAME;
    }
    return LARGE_METADATA;
  }

  // Works out where the passes lie, and whether the file is within the limits.
  DEVICE Status measure(u64 max_pixels) {
    if ((u64)frame.width * frame.height > min(max_pixels, (u64)MOST_RAW)) return TOO_LARGE;
    const u32 samples = (frame.colour & 3) == HAS_COLOUR ? 3 : 1;
    const u32 bits = frame.depth * (samples + frame.colour / HAS_ALPHA);
    frame.pixel_bytes = ceil_div(bits, 8);
    u64 raw = 0;
    u32 phases = 0;
#pragma unroll
    for (u32 number = 0; number < PASSES; ++number) {
      const Pass pass = pass_of(frame.interlaced, number);
      const u32 rows = pass.rows(frame.height);
      const u64 row_bytes = ((u64)pass.columns(frame.width) * bits + 7) / 8;
      if (!rows || !row_bytes || (number && !frame.interlaced)) continue;  // its pitch stays 0
      frame.pass_at[number] = raw, frame.pitch[number] = row_bytes + 1;
      raw += (row_bytes + 1) * rows;
      phases = max(phases, Wavefront((u32)row_bytes / frame.pixel_bytes, rows).phases);
    }
    if (raw > MOST_RAW || frame.stream_bytes > MOST_STREAM) return TOO_LARGE;
    frame.raw_bytes = raw;
    if (raw > (u64)frame.stream_bytes * MOST_RATIO) return WRONG_SIZE;  // before it gets memory
    return phases > allowance(frame) / PHASE_COST ? SLOW_SHAPE : ACCEPTED;
  }

  DEVICE Status choose_mode(bool unchanged) {
    const u32 colour = frame.colour;
    const bool alpha = colour & HAS_ALPHA, deep = frame.depth == 16;
    frame.drops_alpha = !blends && (transparent || (alpha && !unchanged));
    frame.drops_low_byte = deep && !colour && !unchanged;
    if (!unchanged) frame.mode = RGB;
    else if ((colour & HAS_PALETTE) || frame.depth == 1) frame.mode = P;
    else if (colour & HAS_COLOUR) frame.mode = alpha ? RGBA : RGB;
    else frame.mode = alpha ? LA : L;
    return unchanged && deep && colour ? TOO_DEEP : ACCEPTED;
  }
};

KERNEL(WARP)
read_chunks(const u8* upload, const FileSpan* files, const u32* places, i64 exif, i64 unchanged,
            i64 blends, i64 max_pixels, PngJob* jobs) {
  __shared__ u32 crc_table[256];
  fill_crc_table(crc_table);
  const FileSpan file = files[places[blockIdx.x]];
  ChunkWalk walk;
  walk.upload = upload, walk.file = {upload + file.start, file.size}, walk.blends = blends;
  Status status = walk.read(crc_table);
  if (!status) status = walk.measure(max_pixels);
  if (!status) status = walk.choose_mode(unchanged);
  walk.frame.orientation = exif && !status ? walk.metadata.orientation() : 1;
  walk.frame.status = walk.frame.orientation == ORIENTATION_UNKNOWN ? ODD_ORIENTATION : status;
  if (threadIdx.x == 0) jobs[blockIdx.x].frame = walk.frame;
}
