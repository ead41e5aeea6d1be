// A stretch of a file, and the orientation in its EXIF data, for every codec. The orientation is
// decided here only where every Pillow version agrees on it.

struct Bytes {
  const u8* at;
  u32 size;

  DEVICE u32 be16(u32 i) const { return at[i] << 8 | at[i + 1]; }
  DEVICE u32 be32(u32 i) const { return be16(i) << 16 | be16(i + 2); }
  DEVICE Bytes from(u32 i) const { return {at + i, size - i}; }

  template <u32 N>
  DEVICE bool starts_with(const char (&text)[N]) const {
    if (size < N - 1) return false;
#pragma unroll
    for (u32 i = 0; i < N - 1; ++i)
      if (at[i] != (u8)text[i]) return false;
    return true;
  }
};

constexpr u32 ORIENTATION_UNKNOWN = 0;  // only Pillow can tell
constexpr u32 ORIENTATION_ABSENT = 0xff;

DEVICE u32 exif_orientation(Bytes tiff) {
  const bool big = tiff.starts_with("MM\0*");
  if (tiff.size < 8 || !(big || tiff.starts_with("II*\0"))) return ORIENTATION_UNKNOWN;
  const auto read16 = [&](u32 i) { return big ? tiff.be16(i) : tiff.at[i + 1] << 8 | tiff.at[i]; };
  const auto read32 = [&](u32 i) { return big ? tiff.be32(i) : read16(i + 2) << 16 | read16(i); };
  const u32 directory = read32(4);
  if (directory > tiff.size - 2) return ORIENTATION_UNKNOWN;
  const u32 entries = read16(directory);
  if (directory + 2 + 12 * entries > tiff.size) return ORIENTATION_UNKNOWN;
  u32 orientation = ORIENTATION_ABSENT;
  for (u32 entry = directory + 2; entry < directory + 2 + 12 * entries; entry += 12) {
    const u32 type = read16(entry + 2), count = read32(entry + 4);
    if (read16(entry) == 0x0112) {
      // It should be an unsigned short, but phones and photo sites write any type of integer.
      const bool is_short = type == 3 || type == 8, is_long = type == 4 || type == 9;
      const u32 stored = is_long ? read32(entry + 8) : read16(entry + 8);
      const u32 value = stored >= 1 && stored <= 8 ? stored : 1;
      const bool contradicts = orientation != ORIENTATION_ABSENT && orientation != value;
      if (contradicts || !(is_short || is_long) || count != 1) return ORIENTATION_UNKNOWN;
      orientation = value;
    } else if (orientation == ORIENTATION_ABSENT) {
      // Pillow gives up at the first value that lies outside the segment.
      if (type > 12) return ORIENTATION_UNKNOWN;
      const u64 size = (u64)count * (0x8484211842110ull >> 4 * type & 15);  // bytes by TIFF type
      if (size > 4 && read32(entry + 8) + size > tiff.size) return ORIENTATION_UNKNOWN;
    }
  }
  return orientation;
}
