// The application segments that decide colour space and orientation, read as libjpeg and Pillow
// read them. Orientation is decided here only where every Pillow version agrees on it.

// Whether an XMP packet names an orientation. Called by a whole warp.
DEVICE bool mentions_orientation(Bytes xmp) {
  bool found = false;
  for (u32 i = threadIdx.x; i < xmp.size; i += WARP)
    found |= xmp.from(i).starts_with("tiff:Orientation");
  return __ballot_sync(ALL_LANES, found);
}

// Whether Pillow can read these Photoshop resources. It refuses a file in which they stop between a
// code and its name.
DEVICE bool photoshop_is_readable(Bytes segment) {
  for (u64 at = 14; at < segment.size && segment.from(at).starts_with("8BIM");) {
    if (at + 6 >= segment.size) return at + 6 > segment.size;
    at = (at + 7 + segment.at[at + 6] + 1) & ~1ull;
    if (at + 4 > segment.size) break;
    at = (at + 4 + segment.be32(at) + 1) & ~1ull;
  }
  return true;
}

struct Metadata {
  bool jfif = false, adobe = false, seen_exif = false, xmp_orientation = false;
  u32 adobe_transform = 0, exif = ORIENTATION_ABSENT;

  // Reads segment APP`number`. Returns false if Pillow would refuse the file over it.
  DEVICE bool read(u32 number, Bytes segment) {
    if (number == 0 && segment.starts_with("JFIF")) {
      jfif |= segment.size >= 14 && segment.at[4] == 0;
      return segment.size >= 7;
    }
    if (number == 14 && segment.starts_with("Adobe")) {
      if (segment.size >= 12) adobe = true, adobe_transform = segment.at[11];
      return segment.size >= 7;
    }
    if (number == 2 && segment.starts_with("ICC_PROFILE\0")) return segment.size >= 14;
    if (number == 13 && segment.starts_with("Photoshop 3.0\0")) return photoshop_is_readable(segment);
    if (number == 1 && segment.starts_with("Exif\0\0")) {
      exif = seen_exif ? ORIENTATION_UNKNOWN : exif_orientation(segment.from(6));
      seen_exif = true;
    }
    if (number == 1 && exif == ORIENTATION_ABSENT &&
        segment.starts_with("http://ns.adobe.com/xap/1.0/\0"))
      xmp_orientation |= mentions_orientation(segment);
    return true;
  }

  DEVICE u32 orientation() const {
    if (exif != ORIENTATION_ABSENT) return exif;
    return xmp_orientation ? ORIENTATION_UNKNOWN : 1;
  }

  DEVICE ColourSpace colour_space(u32 components, bool named_rgb) const {
    if (components == 1) return GREY;
    if (components == 4) return adobe && adobe_transform ? YCCK : CMYK;
    if (jfif) return YCBCR;
    return (adobe ? adobe_transform == 0 : named_rgb) ? RGB : YCBCR;
  }
};
