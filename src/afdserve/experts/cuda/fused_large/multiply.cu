// An item's product, on the tensor cores.

// A warpgroup's 128 lines go to its two sums by alternate eights. So a warp has 32 lines in a row,
// and in the first product one sum is the gate and the other the up projection.
using Sums = float[2][PICKS / 2];

__device__ u64 operand(u32 at, u32 bytes_between_eights) {
  return u64(1u << 30 | bytes_between_eights >> 4) << 32 | (at >> 4 & 0x3FFF) | 1 << 16;
}

__device__ void release(Shared &s, u32 stage) {
  if (threadIdx.x % 32 < CLUSTER)
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     in_block(&s.empty[stage], threadIdx.x % 32))
                 : "memory");
}

__device__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

__device__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from reading sums before the wait for them.
template <int N> __device__ void pin(float *sums) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Returns the last stage, which is not released: the results pass through it.
template <int N>
__device__ __forceinline__ u32 multiply(Shared &s, const Item &item, Ring<STAGES> &stage,
                                        Sums &sums, u32 half) {
  if constexpr (N > 16)
    if (item.count <= N - 16) return multiply<N - 16>(s, item, stage, sums, half);
  u32 last;
  int steps = item.steps;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait(s.full[stage.at], stage.phase);
    u32 base = address(s.stage[stage.at]);
    u64 weights = operand(base + half * (WEIGHT_BYTES / 2), 16 * STEP);
    u64 rows = operand(base + WEIGHT_BYTES, 8 * STEP);
    if constexpr (FP8) {
      const float *scales = s.scales[stage.at];
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        float product[N / 2];
        begin_products();
#pragma unroll
        for (int k = 0; k < 4; ++k) mma<N>(product, weights + 64 * eight + 2 * k, rows + 2 * k, k);
        end_products();
        float weight = scales[PICKS + (item.up ? eight : half)];
        await_products();
        pin<N>(product);
#pragma unroll
        for (int i = 0; i < N / 2; i += 4) {
          float2 row = *(const float2 *)&scales[2 * i + threadIdx.x % 4 * 2];
          row.x *= weight, row.y *= weight;
#pragma unroll
          for (int j = 0; j < 4; ++j)
            sums[eight][i + j] += product[i + j] * (j % 2 ? row.y : row.x);
        }
        pin<N>(sums[eight]);
      }
      __syncwarp();
      if (step + 1 < steps) release(s, stage.at);
    } else {
      begin_products();
#pragma unroll
      for (int k = 0; k < 8; ++k)
        mma<N>(sums[k % 2], weights + k % 2 * 64 + k / 2 * 2, rows + k / 2 * 2, 1);
      end_products();
      await_products();  // The other warpgroup fills the gap, and the stage is free a step sooner.
      if (step + 1 < steps) release(s, stage.at);
    }
    last = stage.at;
    stage.advance();
  }
  if constexpr (!FP8) await_products(), pin<N>(sums[0]), pin<N>(sums[1]);
  return last;
}
