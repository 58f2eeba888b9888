// The warp that draws items, and describes each to the others.

__device__ int count_tiles(Shared &s, const Buffers &b, int lane) {
  for (int expert = lane; expert < EXPERTS; expert += 32)
    s.count[expert] = min(__ldcg(b.counts + expert * COUNT_STRIDE), CAPACITY);
  int total = s.tiles_before[0] = 0;
  for (int expert = lane; expert - lane < EXPERTS; expert += 32) {
    int sum = expert < EXPERTS ? (s.count[expert] + CLUSTER * PICKS - 1) / (CLUSTER * PICKS) : 0;
    for (int span = 1; span < 32; span *= 2) {
      int before = __shfl_up_sync(~0u, sum, span);
      if (lane >= span) sum += before;
    }
    if (expert < EXPERTS) s.tiles_before[expert + 1] = total + sum;
    total += __shfl_sync(~0u, sum, 31);
  }
  __syncwarp();
  return total;
}

// A tile's second product is drawn LAG items after its first: late enough that its activations are
// written, and soon enough that they are still in the cache. An item waits only for earlier ones.
__device__ void locate(int ticket, int tiles, bool &up, int &tile, int &column) {
  constexpr int BOTH = UP_ITEMS + DOWN_ITEMS;
  int lag = min(LAG / BOTH + 1, tiles);
  int mixed = ticket - lag * UP_ITEMS, last = mixed - (tiles - lag) * BOTH;
  if (mixed < 0) {
    up = true, tile = ticket / UP_ITEMS, column = ticket % UP_ITEMS;
  } else if (last >= 0) {
    up = false, tile = tiles - lag + last / DOWN_ITEMS, column = last % DOWN_ITEMS;
  } else {
    up = mixed % BOTH < UP_ITEMS;
    tile = mixed / BOTH + (up ? lag : 0), column = mixed % BOTH - (up ? 0 : UP_ITEMS);
  }
}

// The drawing warp's only way to wait. It outlives the others, so its limit bounds their waits too.
// Meanwhile it announces finished activations, whose fence would hold up a multiplier.
struct Watch {
  Shared &s;
  int *written, unfinished = 0;
  Ring<SLOTS> oldest;

  template <class Condition> __device__ void until(Condition met) {
    for (u64 start = 0, now; !met(); __nanosleep(40)) {
      if (unfinished && passed(s.done[oldest.at], oldest.phase)) {
        const Item &item = s.item[oldest.at];
        if (item.up && threadIdx.x % 32 == 0)
          asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(written + item.tile)
                       : "memory");
        __syncwarp();
        oldest.advance(), --unfinished;
      }
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
      if (!start) start = now;
      if (now > start + PATIENCE_NS) __trap();
    }
  }
};

__device__ int draw(Shared &s, const Buffers &b, Watch &watch, Ring<SLOTS> slot, int lane) {
  if (cluster_rank() == 0) {
    int ticket = uniform(lane ? 0 : atomicAdd(b.progress, 1));
    if (0 < lane && lane < CLUSTER)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
              in_block(&s.ticket[slot.at], lane)),
          "r"(ticket), "r"(in_block(&s.drawn[slot.at], lane))
          : "memory");
    return ticket;
  }
  if (lane == 0) expect(s.drawn[slot.at], 4);
  watch.until([&] { return passed(s.drawn[slot.at], slot.phase); });
  return s.ticket[slot.at];
}

// The kernel before this one brings the rows. The counts and picks are older, and so complete.
__device__ void after_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ void find_rows(Item &item, const Buffers &b, const int *picks, int count, bool up,
                          int lane) {
  constexpr int EACH = (PICKS + 31) / 32;
  u32 pick[EACH];
  u64 row[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    pick[i] = 32 * i + lane < count ? __ldcg(picks + 32 * i + lane) : 0;
  after_previous();
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    row[i] = !up   ? u64(b.active) + u64(pick[i]) * (WIDTH * VALUE_BYTES)
             : FP8 ? u64(b.rows) + u64(pick[i] / TOP_K) * HIDDEN
                   : __ldcg(b.records + pick[i] / TOP_K * FIELDS + ROW_AT);
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (int at = 32 * i + lane; at < PICKS)
      item.pick[at] = pick[i], item.row[at % 8][at / 8] = row[i];
}

__device__ void draw_items(Shared &s, const Buffers &b, int lane) {
  int tiles = count_tiles(s, b, lane);
  Watch watch{s, b.progress + 1};
  Ring<SLOTS> slot;
  for (u32 phase = 0;; phase ^= 1, slot.advance()) {
    Item &item = s.item[slot.at];
    int ticket = draw(s, b, watch, slot, lane), tile, column, expert = 0;
    if (ticket >= tiles * (UP_ITEMS + DOWN_ITEMS)) {
      item.steps = 0;
      after_previous();
      arrive(s.described[slot.at]), arrive(s.ready[slot.at]);
      return watch.until([&] { return !watch.unfinished; });
    }
    bool up;
    locate(ticket, tiles, up, tile, column);
    for (int other = lane; other < EXPERTS; other += 32)
      expert += s.tiles_before[other + 1] <= tile;
    expert = __reduce_add_sync(~0u, expert);

    // The expert's picks are dealt evenly to its tiles' blocks, in sixteens.
    int all = s.count[expert], sixteens = (all + 15) / 16, before = s.tiles_before[expert];
    int shares = (s.tiles_before[expert + 1] - before) * CLUSTER;
    int share = (tile - before) * CLUSTER + cluster_rank();
    int first = share * sixteens / shares * 16;
    int count = min((share + 1) * sixteens / shares * 16, all) - first;
    if (lane == 0) {
      item.steps = up ? UP_STEPS : DOWN_STEPS, item.up = up, item.expert = expert;
      item.tile = tile, item.column = column, item.count = count, item.only = shares == CLUSTER;
    }
    arrive(s.described[slot.at]);

    find_rows(item, b, b.picks + expert * CAPACITY + first, count, up, lane);
    if (!up)
      watch.until([&] {
        int written;
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                     : "=r"(written)
                     : "l"(b.progress + 1 + tile)
                     : "memory");
        return __all_sync(~0u, written == UP_ITEMS * CLUSTER);
      });
    arrive(s.ready[slot.at]);
    ++watch.unfinished;
    watch.until([&] { return watch.unfinished < SLOTS && passed(s.wanted, phase); });
  }
}
