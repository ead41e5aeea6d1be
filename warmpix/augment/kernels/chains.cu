// One thread block takes an image through all its ops, so one launch serves any mix of them. An
// image of a model's size stays in the L2 cache on the way.

DEVICE Rgb cropped(const Op& op, Image source, i32 y, i32 x) {
  y += (i32)op.values[0], x += (i32)op.values[1];
  if ((u32)y < source.height && (u32)x < source.width) return source.at(y, x);
  if (op.mode == CONSTANT) return fill_of(op);
  return source.at(padded(y, source.height, op.mode), padded(x, source.width, op.mode));
}

DEVICE void carry_out(const Op& op, Image source, Image target, u8* spare) {
  const double value = op.values[0];
  switch (op.kind) {
    case SATURATION: return target.paint([&](u32 y, u32 x) { return saturated(source.at(y, x), value); });
    case HUE: return target.paint([&](u32 y, u32 x) { return hue_shifted(source.at(y, x), value); });
    case SHARPNESS: return target.paint([&](u32 y, u32 x) { return sharpened(source, y, x, value); });
    case FLIP:
      return target.paint([&](u32 y, u32 x) {
        return op.mode ? source.at(y, source.width - 1 - x) : source.at(source.height - 1 - y, x);
      });
    case CROP: return target.paint([&](u32 y, u32 x) { return cropped(op, source, y, x); });
    case WARP_PIXELS: return warp_pixels(op, source, target, (i32*)spare);
    case BLUR: return blur(op, source, target, (float*)spare);
    case PILLOW_BLUR: return pillow_blur(op, source, target, spare);
    default: return map_levels(op, source, target);
  }
}

KERNEL(OP_THREADS) run_chains(const Chain* chains, const Op* ops) {
  const Chain chain = chains[blockIdx.x];
  Image source = {(u8*)chain.source, (u32)chain.size[0], (u32)chain.size[1]};
  for (i64 i = 0; i < chain.ops; ++i) {
    const Op op = ops[chain.first_op + i];
    Image target = {(u8*)((chain.ops - i) % 2 ? chain.target : chain.other), source.height, source.width};
    if (op.size[0]) target.height = op.size[0], target.width = op.size[1];
    carry_out(op, source, target, (u8*)chain.spare);
    source = target;
    __syncthreads();
  }
}
