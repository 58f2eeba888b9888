// The warps that fill the stages: weights through the copy engine, and rows from where they lie.

__device__ void load_weights(Shared &s, const TensorMap &up, const TensorMap &down) {
  constexpr int OWN = LINES / CLUSTER;
  Ring<STAGES> stage;
  for (Ring<SLOTS> slot;; slot.advance()) {
    wait(s.described[slot.at], slot.phase);
    const Item &item = s.item[slot.at];
    int steps = item.steps;
    if (!steps) return;
    const TensorMap *map = item.up ? &up : &down;
    int line = (item.expert * (item.up ? UP_ITEMS : DOWN_ITEMS) + item.column) * LINES;
    u64 policy = item.only ? evict_first() : evict_normal();
    for (int step = 0; step < steps; ++step, stage.advance()) {
      wait(s.empty[stage.at], stage.phase ^ 1);
      u32 full = address(&s.full[stage.at]);
      u32 to = address(s.stage[stage.at]) + cluster_rank() * OWN * STEP;
      expect(s.full[stage.at], WEIGHT_BYTES);
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
          "l"(map), "r"(step * STEP), "r"(line + cluster_rank() * OWN), "r"(full),
          "h"((unsigned short)((1 << CLUSTER) - 1)), "l"(policy)
          : "memory");
      // An item drawn sooner could be one that an idle cluster should have had.
      if (step == max(steps - NOTICE, 0)) arrive(s.wanted);
    }
  }
}

__device__ void copy_piece(u32 to, u64 from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ void copy_scale(float *to, const float *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(to)), "l"(from) : "memory");
}

// Eight threads copy a row's 128 bytes, in the order that the copy engine would give them.
__device__ void gather_rows(Shared &s, const Buffers &b, int thread) {
  constexpr int ROWS = PICKS / 8, TOGETHER = 6, SCALES = (PICKS + GATHERERS - 1) / GATHERERS;
  int own = thread / 8, piece = thread % 8;
  Ring<STAGES> stage;
  for (Ring<SLOTS> slot;; slot.advance()) {
    wait(s.ready[slot.at], slot.phase);
    const Item &item = s.item[slot.at];
    int steps = uniform(item.steps), count = uniform(item.count), up = uniform(item.up);
    if (!steps) return;
    u32 scale[SCALES];
#pragma unroll
    for (int i = 0; i < SCALES; ++i) {
      u32 pick = item.pick[min(GATHERERS * i + thread, PICKS - 1)];
      scale[i] = (up ? pick / TOP_K : pick) * steps;
    }
    // The first product's two blocks of weights are the gate's and the up projection's.
    u32 block = up ? item.expert * 2 * UP_ITEMS + item.column + thread * UP_ITEMS
                   : (item.expert * DOWN_ITEMS + item.column) * 2 + thread;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage.advance()) {
      wait(s.empty[stage.at], stage.phase ^ 1);
      u32 to = address(s.stage[stage.at]) + WEIGHT_BYTES + own * STEP + (piece ^ own) * 16;
      // A copy holds its address's registers for a while, and these warps have few.
#pragma unroll
      for (int first = 0; first < ROWS && 8 * first < count; first += TOGETHER) {
        u64 from[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER && first + i < ROWS; ++i) {
          from[i] = item.row[own][first + i] + u32(step * STEP + piece * 16);
          asm volatile("" : "+l"(from[i]));
        }
#pragma unroll
        for (int i = 0; i < TOGETHER && first + i < ROWS; ++i)
          if (8 * (first + i) < count - own) copy_piece(to + 8 * (first + i) * STEP, from[i]);
      }
      if (FP8) {
        float *scales = s.scales[stage.at] + thread;
#pragma unroll
        for (int i = 0; i < SCALES; ++i)
          if (GATHERERS * i + thread < count)
            copy_scale(scales + GATHERERS * i,
                       (up ? b.row_scales : b.active_scales) + (scale[i] + step));
        if (thread < 2)
          copy_scale(scales + PICKS, (up ? b.up_scales : b.down_scales) + (block * steps + step));
      }
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address(&s.full[stage.at]))
          : "memory");
    }
  }
}
