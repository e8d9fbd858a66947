// The mixture-of-experts sort: a stable counting sort of the tokens' choices by expert.
// `codegen/standalone/moe_sort.py` generates the kernels' bodies. Runs on sm_80 and later.
#pragma once

#include "standalone/moe_rows.cuh"

// The run-time sizes. A position is one choice of one token, and each token has `choices` of them.
// Each expert's rows are padded to a multiple of `row_multiple`, and the results have `rows` in all.
struct SortExtents {
  i64 positions, choices, experts, rounds, row_multiple, rows;
};

// The results: the end of each expert's rows, each sorted row's token, each position's sorted row,
// and each sorted row's position. Dropped choices and padding give -1.
struct Routing {
  i32 *offsets, *gather, *slots, *order;
};

// Each warp takes a range of positions, `rounds` for each lane. Each expert has a bin, and the
// dropped choices have one more. One CTA sorts with `place` alone. With several CTAs, at most
// `MostCtas`, a kernel that runs `count` goes first.
template <int Warps, int MostCtas, class Index> struct ExpertSort {
  static constexpr u32 THREADS = Warps * WARP_THREADS, BATCH = 4, NO_BIN = ~0u;
  const SortExtents& extents;
  const Matrix<Index> experts;
  u32* const cta_counts;  // a row of bins for each CTA
  const u32 choices = extents.choices, dropped = extents.experts, bins = dropped + 1;
  const u32 warp = threadIdx.x / WARP_THREADS, lane = threadIdx.x % WARP_THREADS;

  // Shared memory holds rows of counts, with one count for each bin, and then a word for each warp.
  DEV u32& word(u32 row, u32 column) const { return shared_at<u32>(4 * (row * bins + column)); }
  DEV u32& in_all_ctas(u32 bin) const { return word(0, bin); }
  DEV u32& in_earlier_ctas(u32 bin) const { return word(1, bin); }
  // Once a bin's counts are summed, their words hold the range of rows that pad the bin.
  DEV u32& padding_start(u32 bin) const { return word(0, bin); }
  DEV u32& padding_end(u32 bin) const { return word(1, bin); }
  DEV u32& in_warp(u32 warp_index, u32 bin) const { return word(2 + warp_index, bin); }
  DEV u32& scanned_by(u32 warp_index) const { return word(2 + Warps, warp_index); }

  DEV void clear(u32 rows) const {
    for (u32 i = threadIdx.x; i < rows * bins; i += THREADS) word(0, i) = 0;
    __syncthreads();
  }

  // The whole warp calls `use(position, bin)` together, in the order of the positions. Returns
  // whether each of this lane's choices is valid: an expert, or else -1 or `dropped`, which both
  // drop the choice.
  template <class Use> DEV bool each_choice(Use use) const {
    bool valid = true;
    const u32 rounds = extents.rounds, positions = extents.positions;
    const u32 start = (blockIdx.x * Warps + warp) * rounds * WARP_THREADS + lane;
#pragma unroll 1
    for (u32 round = 0; round < rounds; round += BATCH) {
      Index chosen[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 position = min(start + min(round + i, rounds - 1) * WARP_THREADS, positions - 1);
        chosen[i] = experts(position / choices, position % choices);
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 position = start + (round + i) * WARP_THREADS;
        valid &= u64(chosen[i]) + 1 <= u64(dropped) + 1;
        if (round + i < rounds)
          use(position, position < positions ? u32(min(u64(chosen[i]), u64(dropped))) : NO_BIN);
      }
    }
    return valid;
  }

  // Writes this CTA's histogram to `cta_counts`.
  DEV void count() const {
    each_choice([&](u32, u32 bin) {
      if (bin != NO_BIN) atomicAdd(&word(0, bin), 1);
    });
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < bins; bin += THREADS)
      cta_counts[blockIdx.x * bins + bin] = word(0, bin);
  }

  // Gives each choice its sorted row, and writes the results.
  DEV void place(const Routing& routing) const {
    each_choice([&](u32, u32 bin) {
      if (bin != NO_BIN) atomicAdd(&in_warp(warp, bin), 1);
    });
    if (gridDim.x > 1) add_cta_counts();
    __syncthreads();
    counts_to_first_rows(routing.offsets);
    const bool valid = each_choice([&](u32 position, u32 bin) {
      const u32 peers = __match_any_sync(ALL_LANES, bin), rank = __popc(peers & (1u << lane) - 1);
      const u32 row = bin == NO_BIN ? 0 : in_warp(warp, bin) + rank;
      __syncwarp();
      if (bin != NO_BIN) {
        if (rank == 0) in_warp(warp, bin) = row + __popc(peers);
        routing.slots[position] = bin == dropped ? -1 : i32(row);
        routing.order[row] = bin == dropped ? -1 : i32(position);
        routing.gather[row] = bin == dropped ? -1 : i32(position / choices);
      }
      __syncwarp();
    });
    if (extents.row_multiple > 1) fill_padding(routing);
    assert(valid && "epifuse: a choice in `experts` is outside -1 to `num_experts`");
  }

  // Marks the rows that no choice has. A warp takes an expert's padding. The rows that follow the
  // dropped choices may be many, so all the threads share those.
  DEV void fill_padding(const Routing& routing) const {
    const auto fill = [&](u32 first, u32 end, u32 step) {
      for (u32 row = first; row < end; row += step) routing.order[row] = routing.gather[row] = -1;
    };
    for (u32 bin = blockIdx.x * Warps + warp; bin < dropped; bin += gridDim.x * Warps)
      fill(padding_start(bin) + lane, padding_end(bin), WARP_THREADS);
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    fill(padding_start(dropped) + thread, extents.rows, gridDim.x * THREADS);
  }

  // Sums the histograms in `cta_counts`, over all the CTAs and over those before this one.
  DEV void add_cta_counts() const {
    constexpr u32 CTAS = MostCtas / Warps;
    for (u32 first = lane; first < bins; first += 2 * BATCH * WARP_THREADS) {
      u32 counts[2 * BATCH][CTAS] = {};
#pragma unroll
      for (u32 i = 0; i < 2 * BATCH; ++i)
#pragma unroll
        for (u32 j = 0; j < CTAS; ++j) {
          const u32 bin = first + i * WARP_THREADS, cta = warp * CTAS + j;
          if ((bin < bins) & (cta < gridDim.x)) counts[i][j] = cta_counts[cta * bins + bin];
        }
#pragma unroll
      for (u32 i = 0; i < 2 * BATCH; ++i) {
        u32 all = 0, earlier = 0;
#pragma unroll
        for (u32 j = 0; j < CTAS; ++j) {
          all += counts[i][j];
          earlier += warp * CTAS + j < blockIdx.x ? counts[i][j] : 0;
        }
        if (all) atomicAdd(&in_all_ctas(first + i * WARP_THREADS), all);
        if (earlier) atomicAdd(&in_earlier_ctas(first + i * WARP_THREADS), earlier);
      }
    }
  }

  // A prefix sum that replaces each warp's count of a bin by the sorted row of the warp's first
  // choice in that bin. The first CTA also writes the `offsets`.
  DEV void counts_to_first_rows(i32* offsets) const {
    u32 rows_before = 0;
    for (u32 first = 0; first < bins; first += THREADS) {
      const u32 bin = first + threadIdx.x;
      u32 counts[Warps] = {}, total = 0;
      if (bin < bins) {
#pragma unroll
        for (u32 i = 0; i < Warps; ++i) {
          counts[i] = in_warp(i, bin);
          total += counts[i];
        }
        if (gridDim.x > 1) total = in_all_ctas(bin);
      }
      const u32 multiple = extents.row_multiple;
      const u32 padded = (total + multiple - 1) / multiple * multiple;
      u32 end = padded;
#pragma unroll
      for (u32 distance = 1; distance < WARP_THREADS; distance *= 2) {
        const u32 below = __shfl_up_sync(ALL_LANES, end, distance);
        end += lane >= distance ? below : 0;
      }
      if (lane == WARP_THREADS - 1) scanned_by(warp) = end;
      __syncthreads();
      const u32 of_warp = lane < Warps ? scanned_by(lane) : 0;
      end += rows_before + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
      rows_before += __reduce_add_sync(ALL_LANES, of_warp);

      if (bin < dropped && blockIdx.x == 0) offsets[bin] = end;
      if (bin < bins) {
        u32 row = end - padded + in_earlier_ctas(bin);
        padding_start(bin) = end - padded + total;
        padding_end(bin) = end;
#pragma unroll
        for (u32 i = 0; i < Warps; ++i) {
          in_warp(i, bin) = row;
          row += counts[i];
        }
      }
      __syncthreads();
    }
  }
};
