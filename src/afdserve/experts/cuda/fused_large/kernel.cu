// Both products of a layer of SiLU-gated experts, for batches with many picks an expert.
// compiler.py joins these files, and puts the sizes and the `mma` instructions in front.
//
// A *tile* is up to CLUSTER * PICKS picks of one expert. An *item* is a tile times 256 lines of
// one of the expert's matrices. Each cluster draws items from one counter until none is left. Its
// blocks divide the picks and share the weights, since the L2 cache cannot feed every block its
// own. Weights are the left operand, so a product is only as wide as its picks, in steps of 16.
//
// In each block, warps 0 to 7 multiply, warp 8 draws items, warp 9 loads weights, and warps 10
// and 11 gather rows. They meet in two rings: one of items, and one of stages of 128 bytes' depth.

__device__ void multiply_items(Shared &s, const Buffers &b) {
  u32 half = uniform(threadIdx.x / 128);
  Ring<STAGES> stage;
  for (Ring<SLOTS> slot;; slot.advance()) {
    wait(s.ready[slot.at], slot.phase);
    const Item &item = s.item[slot.at];
    if (!item.steps) return;
    Sums sums = {};
    u32 last = multiply<PICKS>(s, item, stage, sums, half);
    if (item.up)
      write_activations(b, item, sums, s.stage[last]);
    else
      write_parts(b, item, sums, s.stage[last]);
    __syncwarp();
    release(s, last);
    arrive(s.done[slot.at]);
  }
}

extern "C" __global__ __cluster_dims__(CLUSTER)
    __launch_bounds__(THREADS, 1) void large_experts(const __grid_constant__ TensorMap up,
                                                     const __grid_constant__ TensorMap down,
                                                     const __grid_constant__ Buffers buffers) {
  extern __shared__ __align__(1024) char memory[];
  Shared &s = *(Shared *)memory;
  if (threadIdx.x == 0) {
    for (int at = 0; at < STAGES; ++at)
      init(s.full[at], 1 + GATHERERS), init(s.empty[at], CLUSTER * MULTIPLIERS / 32);
    for (int at = 0; at < SLOTS; ++at)
      init(s.drawn[at], 1), init(s.described[at], 32), init(s.ready[at], 32),
          init(s.done[at], MULTIPLIERS);
    init(s.wanted, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_cluster();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_items(s, buffers);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 8)
      draw_items(s, buffers, lane);
    else if (warp > 9)
      gather_rows(s, buffers, threadIdx.x % GATHERERS);
    else if (lane == 0)
      load_weights(s, up, down);
    __syncwarp();
  }
  sync_cluster();  // A block's barriers must outlive its neighbour's use of them.
}
