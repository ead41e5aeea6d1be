// Carries out each image's chain of pixel ops, whatever mix of them a batch has.
//
// One thread block takes a small image through all its ops, which keeps it in the L2 cache. A large
// image has many blocks, and a launch for each pass: the `turn`th launch does the `turn`th pass.

struct Chain {
  i64 source, target;
  i64 other;  // results go here and to the target by turns
  i64 spare;
  i64 first_op, ops;
  i64 first_block, blocks;
};

DEVICE u32 passes_of(i32 kind) {
#define CASE(number, name, passes) if (kind == number) return passes;
  EACH_OP(CASE)
#undef CASE
  return 0;
}

DEVICE void carry_out(const Task& task) {
  switch (task.op.kind) {
#define CASE(number, name, passes) case number: return op_##name(task);
    EACH_OP(CASE)
#undef CASE
  }
}

KERNEL(OP_THREADS) run_chains(const Chain* chains, const Op* ops, i64 count, i64 turn) {
  const Chain& chain =
      chains[last_starting_by(blockIdx.x, (u32)count, [&](u32 i) { return (u32)chains[i].first_block; })];
  const u32 block = blockIdx.x - (u32)chain.first_block, blocks = chain.blocks, length = chain.ops;
  if (blocks == 1 && turn) return;
  u8* source = (u8*)chain.source;
  for (u32 i = 0, passed = 0; i < length; ++i) {
    const Op& op = ops[chain.first_op + i];
    u8* target = (u8*)((length - i) % 2 ? chain.target : chain.other);
    for (u32 pass = 0, passes = passes_of(op.kind); pass < passes; ++pass, ++passed) {
      if (blocks > 1 && passed != turn) continue;
      const Image from = {source, (u32)op.sides[0], (u32)op.sides[1], CHANNELS_OF(op.modes[0])};
      const Image to = {target, (u32)op.size[0], (u32)op.size[1], CHANNELS_OF(op.modes[1])};
      carry_out({op, from, to, (u8*)chain.spare, pass, block, blocks});
      __syncthreads();
    }
    source = target;
  }
}
