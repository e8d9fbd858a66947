// How a CTA is organised, and the unit of work that its parts pass between them.
#pragma once
#include "sync.cuh"

// Warpgroup 0 loads. The consumers after it either share each tile's rows or, in ping-pong, take
// alternate tiles, so that one's epilogue runs behind the other's matrix work.
template <int TileM, int TileN, int Consumers, bool Pingpong, int ClusterM, int ClusterN,
          int BatchAxes>
struct TileShape {
  static constexpr int M = TileM, N = TileN, K = 64;
  static constexpr int CONSUMERS = Consumers;
  static constexpr bool PINGPONG = Pingpong;
  static constexpr int CLUSTER_M = ClusterM, CLUSTER_N = ClusterN, CLUSTER = ClusterM * ClusterN;
  static constexpr int BATCH_AXES = BatchAxes;
  static constexpr int CONSUMERS_PER_TILE = Pingpong ? 1 : Consumers;
  static constexpr int CONSUMER_ROWS = TileM / CONSUMERS_PER_TILE;

  static DEV int rank_m() { return blockIdx.x % CLUSTER_M; }
  static DEV int rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

  // One tile of the output, and the steps along K that this CTA sums for it.
  struct Work {
    Array<int, BatchAxes> batch;
    int row, row_end;  // the end is that of the matrix, which may fall inside the tile
    int col;           // counted in tiles: the epilogue says which columns each one has
    int k_begin, k_end;
    int slice;  // which part of the sum over K that range is

    DEV int steps() const { return k_end - k_begin; }

    // As seen by a section of the epilogue that starts at that tile.
    DEV Work from_col(int first) const {
      Work work = *this;
      work.col -= first;
      return work;
    }
  };

  // A consumer thread.
  struct Thread {
    int warp;  // among all the consumers' warps
    int lane;

    DEV int consumer() const { return warp / WARPGROUP_WARPS; }
    DEV int warp_in_group() const { return warp % WARPGROUP_WARPS; }
    DEV int in_group() const { return threadIdx.x % WARPGROUP_THREADS; }
    DEV int first_row() const { return Pingpong ? 0 : consumer() * CONSUMER_ROWS; }
  };
};
