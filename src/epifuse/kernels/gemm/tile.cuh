// How a CTA is organised, and the unit of work that its parts pass between them.
#pragma once
#include "gemm/groups.cuh"

// A team is `M` by `N` CTAs on neighbouring tiles, which share operands by multicast. A cluster is
// one team or, if it `Splits` K, a team for each slice. The launch says how many those are.
template <int M, int N, bool Splits> struct TeamShape {
  static constexpr int DOWN = M, ACROSS = N, SIZE = M * N;
  static constexpr bool ALONE = SIZE == 1 && !Splits;

  static DEV int rank() { return blockIdx.x % SIZE; }
  static DEV int rank_m() { return blockIdx.x % M; }
  static DEV int rank_n() { return blockIdx.x / M % N; }

  static DEV u32 slice() { return Splits ? __clusterRelativeBlockRank() / SIZE : 0; }
  static DEV u32 slices() { return Splits ? __clusterSizeInBlocks() / SIZE : 1; }
  static DEV u32 first_in_cluster() { return slice() * SIZE; }
  static DEV u32 cluster() { return Splits ? __clusterIdx().x : blockIdx.x / SIZE; }
  static DEV u32 clusters() { return Splits ? __clusterGridDimInClusters().x : gridDim.x / SIZE; }
};

enum class Role { LOADER, CONSUMER, OWN_WARP };

struct StepRange {
  int begin, end;

  DEV int count() const { return end - begin; }
};

// Warpgroup 0 loads. The consumers after it either share each tile's rows or, in ping-pong, take
// alternate tiles, so that one's epilogue runs behind the other's matrix work. Until the epilogue,
// those that share a tile may share it `ByColumns` instead.
template <int TileM, int TileN, int Consumers, bool Pingpong, class CtaTeam, int BatchAxes,
          int Phases, bool ByColumns = false, class GroupEnds = NoGroups, int GatherWarps = 0>
struct TileShape {
  using Team = CtaTeam;
  using Groups = GroupEnds;
  static constexpr bool GROUPS_ROWS = Groups::DIVIDED == Divided::ROWS;
  static constexpr bool GROUPS_DEPTH = Groups::DIVIDED == Divided::DEPTH;
  static constexpr int GATHER_WARPS = GatherWarps;
  static constexpr int M = TileM, N = TileN;
  static constexpr int CONSUMERS = Consumers, CONSUMER_WARPS = Consumers * WARPGROUP_WARPS;
  static constexpr bool PINGPONG = Pingpong, BY_COLUMNS = ByColumns;
  static constexpr int BATCH_AXES = BatchAxes, PHASES = Phases;
  static constexpr int CONSUMERS_PER_TILE = Pingpong ? 1 : Consumers;
  static constexpr int CONSUMER_ROWS = TileM / CONSUMERS_PER_TILE;
  static constexpr bool RAGGED = CONSUMER_ROWS % 64;  // some warps have no rows in the last slab

  // One tile of the output, and the steps along K that this CTA sums for it.
  struct Work {
    Array<int, BatchAxes> batch;
    int row, row_end;  // the end is the matrix's, the group's, or a ragged consumer's own
    int col;           // counted in tiles: the epilogue says which columns each one has
    Array<StepRange, Phases> k;
    int slice;       // which part of the sum over K that is
    int tail_index;  // among the tiles of a split last wave, or -1

    DEV int steps() const {
      int total = 0;
#pragma unroll
      for (int phase = 0; phase < Phases; ++phase) total += k[phase].count();
      return total;
    }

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
    // Its first row of A's tile, and its first column of B's.
    DEV int a_start() const { return ByColumns ? 0 : first_row(); }
    DEV int b_start() const { return ByColumns ? consumer() * (TileN / Consumers) : 0; }
  };
};
