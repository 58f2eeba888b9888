// An item's results, turned in shared memory so that each pick's are written in one run.

__device__ u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ROW_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ float gated(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// Each argument is 8 lines by 8 picks. Lane 8 * m + p names the place for pick p of the mth.
__device__ void transpose(char *to, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile(
      "stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address(to)),
      "r"(first), "r"(second), "r"(third), "r"(fourth)
      : "memory");
}

// The fence is for the copy engine, which writes to the stage next.
__device__ void sync_transposed() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_multipliers();
}

// Sixteen lanes hold a group of activations. This follows `quantise` in fused_rows.py.
__device__ uint2 quantise(uint4 packed, float &scale) {
  u32 pairs[] = {packed.x, packed.y, packed.z, packed.w};
  float values[8], most = 1e-10f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    asm("cvt.f32." ROW_TYPE " %0, %1;"
        : "=f"(values[i])
        : "h"((unsigned short)(pairs[i / 2] >> i % 2 * 16)));
    most = fmaxf(most, fabsf(values[i]));
  }
#pragma unroll
  for (int span = 1; span < 16; span *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, span));
  scale = most * (1 / 448.f);
  float inverse = __fdividef(1, scale);
  unsigned short narrow[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(narrow[i])
        : "f"(values[2 * i + 1] * inverse), "f"(values[2 * i] * inverse));
  return {narrow[0] | u32(narrow[1]) << 16, narrow[2] | u32(narrow[3]) << 16};
}

__device__ __forceinline__ void write_activations(const Buffers &b, const Item &item, Sums &sums,
                                                  char *room) {
  u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int count = item.count, column = item.column;
  char *to = room + (lane / 16 * 8 + lane % 8) * 256 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
  sync_multipliers();
#pragma unroll
  for (int i = 0; i < PICKS / 2; i += 8) {
    auto pair = [&](int at) {
      return pack(gated(sums[0][at], sums[1][at]), gated(sums[0][at + 1], sums[1][at + 1]));
    };
    if (2 * i < count) transpose(to + 2 * i * 256, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
  }
  sync_transposed();
  u32 piece = threadIdx.x % 16;
#pragma unroll 1
  for (int group = 0; group < count; group += 48) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      int wanted = group + 16 * i + threadIdx.x / 16, at = min(wanted, PICKS - 1);
      uint4 values = *(const uint4 *)(room + at * 256 + (piece ^ at % 8) * 16);
      u64 run = u64(item.pick[at]) * UP_ITEMS + column;
      if constexpr (FP8) {
        float scale;
        uint2 narrow = quantise(values, scale);
        if (wanted < count) __stcg((uint2 *)b.active + run * 16 + piece, narrow);
        if (wanted < count && piece == 0) __stcg(b.active_scales + run, scale);
      } else if (wanted < count) {
        __stcg((uint4 *)b.active + run * 16 + piece, values);
      }
    }
  }
}

__device__ __forceinline__ void write_parts(const Buffers &b, const Item &item, Sums &sums,
                                            char *room) {
  constexpr int FITTING = STAGE_BYTES / 512 / 16 * 16;
  u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int count = item.count;
  uint4 *parts = (uint4 *)b.parts + item.column * 32 + lane;
  char *to = room + lane % 8 * 512 + ((4 * warp + lane / 8) ^ lane % 8) * 16;
#pragma unroll
  for (int first = 0; first < PICKS; first += FITTING) {
    if (first >= count) break;
    sync_multipliers();
#pragma unroll
    for (int at = first; at < first + FITTING && at < PICKS; at += 8) {
      auto pair = [&](int eight, int i) {
        return pack(sums[eight][at / 2 + i], sums[eight][at / 2 + i + 1]);
      };
      if (at < count)
        transpose(to + (at - first) * 512, pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2));
    }
    sync_transposed();
#pragma unroll 4
    for (int at = first + warp; at < min(count, first + FITTING); at += 8) {
      uint4 values = *(const uint4 *)(room + (at - first) * 512 + (lane ^ warp) * 16);
      uint4 *part = parts + u64(item.pick[at]) * (HIDDEN / 8);
      // Batches of 16 bits come to this kernel only when the cache could not keep their parts.
      u64 policy = FP8 ? evict_last() : evict_normal();
      asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(part),
                   "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "l"(policy));
    }
  }
}
