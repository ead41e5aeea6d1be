// The chunks of text, profiles and EXIF, as far as they decide whether Pillow takes a file and which
// way up it is. All lanes of a warp follow the same path.

constexpr u32 MOST_TEXT = 64 << 20;  // unpacked; Pillow refuses a file with more
constexpr u32 MOST_RATIO = 1032;     // of inflated to deflated bytes
constexpr u32 LONGEST_NAME = 80;     // with its zero

// The place after the zero that ends a name, or 0 if there is none.
DEVICE u32 after_name(Bytes bytes) {
  for (u32 i = 0; i < min(bytes.size, LONGEST_NAME); ++i)
    if (!bytes.at[i]) return i + 1;
  return 0;
}

// The digit in the first tiff:Orientation="D or tiff:Orientation>D.
DEVICE u32 xmp_orientation(Bytes xmp) {
  u32 first = ~0u;  // its place, above the digit
  for (u32 i = threadIdx.x; i < xmp.size && first == ~0u; i += WARP) {
    if (!xmp.from(i).starts_with("tiff:Orientation")) continue;
    const Bytes rest = xmp.from(i + 16);
    const u32 at = rest.starts_with("=\"") ? 2 : rest.starts_with(">") ? 1 : rest.size;
    if (at < rest.size && (u32)(rest.at[at] - '0') < 10) first = i << 4 | (rest.at[at] - '0');
  }
  for (u32 step = 1; step < WARP; step *= 2)
    first = min(first, __shfl_sync(ALL_LANES, first, threadIdx.x ^ step));
  return (first & 15) - 1 < 8 ? first & 15 : 1;
}

enum Packing : u32 { PLAIN, DEFLATED, INTERNATIONAL };  // tEXt; zTXt and iCCP; iTXt

struct Metadata {
  u64 unpacked = 0;  // at the most
  Bytes exif = {}, xmp = {};
  bool odd_exif = false, odd_xmp = false, exif_as_text = false;

  DEVICE void read_exif(Bytes body) { odd_exif |= exif.at != nullptr, exif = body; }

  // Returns false if Pillow might refuse the file over it, or read the pixels differently.
  DEVICE bool read_text(Packing packing, Bytes body) {
    const u32 name = after_name(body);
    if (!name) return false;
    const Bytes rest = body.from(name);
    if (packing != PLAIN && rest.size < 2) return false;
    const bool deflated = packing == DEFLATED || (packing == INTERNATIONAL && rest.at[0]);
    if (packing == DEFLATED && rest.at[0]) return false;
    unpacked += (u64)rest.size * (deflated ? MOST_RATIO : 1);

    // Pillow keeps a text under its name, in the dictionary that has its own findings.
    odd_exif |= body.starts_with("exif\0");
    odd_xmp |= body.starts_with("xmp\0");
    exif_as_text |= body.starts_with("Raw profile type exif\0");
    if (body.starts_with("XML:com.adobe.xmp\0")) {
      if (packing != INTERNATIONAL || deflated || xmp.at) odd_xmp = true;
      else read_xmp(rest.from(2));
    }
    return !(body.starts_with("transparency\0") || body.starts_with("interlace\0") ||
             body.starts_with("bbox\0"));
  }

  DEVICE void read_xmp(Bytes rest) {
    for (u32 field = 0; field < 2; ++field) {  // the language, and the name in that language
      const u32 length = after_name(rest);
      odd_xmp |= !length, rest = rest.from(length);
    }
    xmp = rest;
  }

  DEVICE u32 orientation() const {
    if (odd_exif || (exif_as_text && !exif.at)) return ORIENTATION_UNKNOWN;
    const u32 found = exif.at ? exif_orientation(exif) : ORIENTATION_ABSENT;
    if (found != ORIENTATION_ABSENT) return found;
    return odd_xmp ? ORIENTATION_UNKNOWN : xmp_orientation(xmp);
  }
};
