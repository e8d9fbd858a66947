// Reductions over a tile. Everything is combined in a fixed order, so the bits repeat.
#pragma once
#include "epilogue/subtile.cuh"
#include "common/reducers.cuh"
#include "gemm/pipeline.cuh"

constexpr int common_divisor(int x, int y) { return x ? common_divisor(y % x, x) : y; }

// Over each `Group` neighbouring columns of a chunk, or with 0, over all that are added. A
// reducer's bits may depend on how many columns it takes at a time, which divides `Stride`.
template <class Pass, class Reducer, int Group, int Stride = Pass::COLS> struct RowReduction {
  using T = typename Reducer::Value;
  using Work = typename Pass::Work;
  using Thread = typename Pass::Thread;
  static constexpr int GROUPS = Group ? Pass::PARTS * Pass::COLS / Group : 1;
  static constexpr int SEGMENT = common_divisor(common_divisor(Group, Stride), Pass::COLS);
  Reducer states[2][GROUPS];

  DEV void add(int part, const Array<T, Pass::VALUES>& fragment) {
#pragma unroll
    for (int col = 0; col < Pass::COLS; col += SEGMENT)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Array<T, SEGMENT / Pass::LANES> values;
#pragma unroll
        for (int j = 0; j < SEGMENT / Pass::LANES; ++j)
          values[j] = fragment[Pass::value(half, col / Pass::LANES + j)];
        states[half][Group ? (part * Pass::COLS + col) / max(Group, 1) : 0].add(values);
      }
  }

  DEV void finish() {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) merge_lanes<Pass::LANES, 1>(states[i % 2][i / 2]);
  }

  DEV T at(int half, int col) const {
    return states[half][col / Reducer::KEEP].result(col % Reducer::KEEP);
  }

  // Leaves the tile's part of each row of a slab for a later kernel, and starts afresh.
  DEV void store_rows(T* parts, const Strides<Pass::Tile::BATCH_AXES>& strides, int tiles,
                      const Work& work, Thread thread, int block) {
    finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Pass::first_row(work, thread, block) +
                      Pass::row_in_block(thread.lane, Pass::value(half, 0));
      if (row < work.row_end && work.col < tiles && thread.lane % 4 == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          parts[strides.at(work.batch, row, work.col * Reducer::KEEP + rank)] = at(half, rank);
      states[half][0] = Reducer();
    }
  }

  // Leaves the warp's part of the total for a later kernel.
  DEV void store_total(T* parts, const Strides<Pass::Tile::BATCH_AXES>& strides, int tiles,
                       const Work& work, Thread thread) {
    Reducer total = states[0][0];
    total.merge(states[1][0]);
    merge_lanes<WARP_THREADS, 1>(total);
    const int row = work.row + thread.first_row(),
              col = work.col * WARPGROUP_WARPS + thread.warp_in_group();
    if (row < work.row_end && work.col < tiles && thread.lane == 0)
      parts[strides.at(work.batch, row / Pass::Tile::CONSUMER_ROWS, col)] = total.result(0);
  }
};

// Over a consumer's rows. The warps meet in shared memory, and a later kernel joins the consumers.
template <class Pass, class Reducer, u32 Offset, u32 ConsumerBytes> struct ColumnReduction {
  using T = typename Reducer::Value;
  using Thread = typename Pass::Thread;
  static constexpr int COLS = Pass::VALUES / 2, DOWN = WARP_THREADS / Pass::LANES;

  static DEV Reducer& at(Thread thread, int warp, int col) {
    const u32 index = warp * Pass::TILE_COLS + col;
    return shared_at<Reducer>(Offset + thread.consumer() * ConsumerBytes + index * sizeof(Reducer));
  }

  // Of a lane's two rows in a block, leaving out those after the block's first `rows`.
  template <bool Whole>
  static DEV auto paired(Thread thread, int rows, const Array<T, Pass::VALUES>& fragment) {
    Array<Reducer, COLS> states;
#pragma unroll
    for (int j = 0; j < COLS; ++j) {
      const auto term = [&](int half) {
        const int i = Pass::value(half, j);
        return Whole || Pass::row_in_block(thread.lane, i) < rows ? fragment[i]
                                                                  : Reducer::padding();
      };
      // The compiler would keep an addition to 0, since that changes -0.
      if constexpr (same_type<Reducer, Sum<T>>) states[j].total = term(0) + term(1);
      else states[j].add(Array<T, 2>{term(0), term(1)});
    }
    return states;
  }

  static DEV void add(const typename Pass::Work& work, Thread thread, int block,
                      const Array<T, Pass::VALUES>& fragment) {
    const int rows = work.row_end - Pass::first_row(work, thread, block);
    Array<Reducer, COLS> states;
    if (rows >= Pass::ROWS) {
      states = paired<true>(thread, rows, fragment);
    } else {
      keep_order();  // so that this stays a branch, and whole blocks pay for no selects
      states = paired<false>(thread, rows, fragment);
    }
    auto dealt = merge_and_deal<DOWN, Pass::LANES>(thread.lane, states);
    const int share = thread.lane / Pass::LANES * COLS;
    if (share % DOWN && COLS < DOWN) return;
#pragma unroll
    for (int j = 0; j < (COLS + DOWN - 1) / DOWN; ++j) {
      const int col = Pass::col_in_block(thread.lane, Pass::value(0, u32(share) / DOWN + j));
      Reducer& shared = at(thread, thread.warp_in_group(), Pass::local_col(block) + col);
      if (block >= Pass::ACROSS) dealt[j].merge(shared);
      shared = dealt[j];
    }
  }

  static DEV void store(T* parts, const Strides<Pass::Tile::BATCH_AXES>& strides, int width,
                        const typename Pass::Work& work, Thread thread) {
    sync_warpgroup(thread.consumer());
    const int row = work.row + thread.first_row(), first_col = Pass::first_col(work, 0);
    if (row >= work.row_end) return;
    for (int col = thread.in_group(); col < min(Pass::TILE_COLS, width - first_col);
         col += WARPGROUP_THREADS) {
      Reducer state = at(thread, 0, col);
#pragma unroll
      for (int warp = 1; warp < WARPGROUP_WARPS; ++warp) state.merge(at(thread, warp, col));
      parts[strides.at(work.batch, row / Pass::Tile::CONSUMER_ROWS, first_col + col)] =
          state.result(0);
    }
  }
};

// Joins the parts of a row that the CTAs of a team hold. Each warp writes its states into its
// counterparts' shared memory. One may be a single exchange ahead, so there are two buffers.
template <class Tile, int StateBytes, u32 Offset, u32 BarrierOffset> struct RowExchange {
  using Team = typename Tile::Team;
  static constexpr int ROWS = 16, RANKS = Team::SIZE;
  const typename Tile::Thread thread;
  PipelinePosition<2> position;

  static DEV void init() {
    for (int index = 0; index < 2 * Tile::CONSUMER_WARPS; ++index)
      Barrier::at(BarrierOffset, index).init(1);
  }

  template <class Reduction> DEV void finish(Reduction& reduction) {
    reduction.finish();
    merge(reduction.states[0][0], reduction.states[1][0]);
  }

  template <class Reducer> DEV void merge(Reducer& upper, Reducer& lower) {
    const u32 buffer = thread.warp * 2 + position.slot;
    const auto place = [&](int rank, int half) {
      return Offset + ((buffer * RANKS + rank) * ROWS + half * 8 + thread.lane / 4) * StateBytes;
    };
    const Barrier arrived = Barrier::at(BarrierOffset, buffer);
    __syncwarp();  // every lane has read the last exchange before any lets a peer past this one
    if (elect_lane()) arrived.arrive_expecting(RANKS * ROWS * sizeof(Reducer));
    for (int rank = thread.lane % 4; rank < RANKS; rank += 4) {
      const u32 peer = Team::first_in_cluster() + rank;
      send_to_cta(peer, place(Team::rank_n(), 0), bit_cast<Words<Reducer>>(upper), arrived);
      send_to_cta(peer, place(Team::rank_n(), 1), bit_cast<Words<Reducer>>(lower), arrived);
    }
    arrived.wait(position.parity);
    upper = shared_at<Reducer>(place(0, 0));
    lower = shared_at<Reducer>(place(0, 1));
#pragma unroll 1
    for (int rank = 1; rank < RANKS; ++rank) {
      upper.merge(shared_at<Reducer>(place(rank, 0)));
      lower.merge(shared_at<Reducer>(place(rank, 1)));
    }
    position.advance();
  }
};
