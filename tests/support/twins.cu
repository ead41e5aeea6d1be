// Exposes memo.cuh's find_twin.
KERNEL(TILE_RUNS) find_twins(const TileWords* words, const u16* sizes, u32* twins) {
  __shared__ u16 table[TILE_RUNS];
  twins[threadIdx.x] = find_twin(*words, sizes, TILE_RUNS, table);
}
