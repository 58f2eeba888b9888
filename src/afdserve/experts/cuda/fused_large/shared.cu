// What a block's warps share: sizes, two rings in shared memory, and the barriers that guard them.

using u32 = unsigned;
using u64 = unsigned long long;

constexpr int STAGES = 4, VALUE_BYTES = FP8 ? 1 : 2;
constexpr int UP_ITEMS = 2 * WIDTH / LINES, DOWN_ITEMS = HIDDEN / LINES;
constexpr int UP_STEPS = HIDDEN * VALUE_BYTES / STEP, DOWN_STEPS = WIDTH * VALUE_BYTES / STEP;
constexpr int WEIGHT_BYTES = LINES * STEP, STAGE_BYTES = WEIGHT_BYTES + PICKS * STEP;
constexpr int MULTIPLIERS = 256, GATHERERS = 64;
constexpr int LAG = 256;   // Items between a tile's first product and its second.
constexpr int NOTICE = 6;  // The next item is drawn when this many steps are left to load.
// An item is drawn only once the one before has begun to load. Both blocks' multipliers are then at
// most STAGES steps behind, so the first block never overwrites a ticket that is still needed.
constexpr int SHORTEST = UP_STEPS < DOWN_STEPS ? UP_STEPS : DOWN_STEPS;
constexpr int SLOTS = (STAGES + SHORTEST - 1) / SHORTEST + 2;
constexpr u64 PATIENCE_NS = 4000000000;

struct alignas(64) TensorMap {
  char opaque[128];
};

struct Buffers {
  const int *counts, *picks;
  const u64 *records;
  int *progress;  // Items drawn, then for each tile the blocks that have written activations.
  const char *rows;
  const float *row_scales;
  char *active;
  float *active_scales;
  char *parts;
  const float *up_scales, *down_scales;
};

struct alignas(16) Item {
  u64 row[8][PICKS / 8];  // Addresses, by eights, as the gatherers read them.
  u32 pick[PICKS];
  int steps;  // 0 ends the work.
  int up, expert, tile, column, count;
  int only;  // No other tile needs these weights.
};

struct Shared {
  char stage[STAGES][STAGE_BYTES];
  float scales[STAGES][PICKS + 4];  // Each row's, then two of the weights'.
  Item item[SLOTS];
  u64 full[STAGES], empty[STAGES], drawn[SLOTS], described[SLOTS], ready[SLOTS], done[SLOTS],
      wanted;
  int ticket[SLOTS], count[EXPERTS], tiles_before[EXPERTS + 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "The stages do not fit in shared memory");

template <int SIZE> struct Ring {
  u32 at = 0, phase = 0;
  __device__ void advance() {
    if (++at == SIZE) at = 0, phase ^= 1;
  }
};

__device__ u32 address(const void *shared) { return __cvta_generic_to_shared(shared); }

__device__ u32 in_block(const void *shared, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(rank));
  return mapped;
}

// Tells the compiler that all lanes have one value, which then needs no register of theirs.
__device__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

#define CACHE_POLICY(name)                                               \
  __device__ u64 name() {                                                \
    u64 policy;                                                          \
    asm("createpolicy.fractional.L2::" #name ".b64 %0;" : "=l"(policy)); \
    return policy;                                                       \
  }
CACHE_POLICY(evict_first)
CACHE_POLICY(evict_normal)
CACHE_POLICY(evict_last)

__device__ u32 cluster_rank() { return blockIdx.x % CLUSTER; }

__device__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ void sync_multipliers() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

__device__ void init(u64 &barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(count));
}

__device__ void arrive(u64 &barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

__device__ void expect(u64 &barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(&barrier)),
               "r"(bytes)
               : "memory");
}

__device__ void wait(u64 &barrier, u32 phase) {
  for (u32 done = 0; !done;)
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address(&barrier)), "r"(phase)
        : "memory");
}

__device__ bool passed(u64 &barrier, u32 phase) {
  u32 done;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(address(&barrier)), "r"(phase)
      : "memory");
  return __all_sync(~0u, done);
}
