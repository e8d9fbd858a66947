// The kernel that asserts that a grouped GEMM's offsets and indices are in range. The GEMM itself
// clamps or skips bad values without a report. Runs on sm_80 and later.
#pragma once

#include "common/sync.cuh"
#include "common/view.cuh"
#include "ptx/dependent_launch.cuh"

// Each CTA checks `CtaRows` entries of each index, and the first CTA checks the offsets too.
template <class Offset, int CtaRows, int Threads> struct GroupCheck {
  const Offset* ends;
  i64 stride;
  int groups, rows;

  DEV i64 end(int group) const { return group < 0 ? 0 : ends[group * stride]; }

  DEV void offsets() const {
    if (blockIdx.x > 0) return;
    for (int group = threadIdx.x; group < groups; group += Threads) {
      const bool rises = end(group - 1) <= end(group), fits = end(group) <= rows;
      assert(rises &&
             "epifuse: `offsets` falls, and must be the cumulative sum of the group sizes");
      assert(fits && "epifuse: `offsets` ends past the last row");
    }
  }

  template <class Index> DEV void gather(RowIndex<Index> index) const {
    assert(is_valid(index) && "epifuse: a `gather` index is neither a row of `a` nor -1");
  }

  template <class Index> DEV void scatter(RowIndex<Index> index) const {
    assert(is_valid(index) && "epifuse: a `scatter` index is neither a row of the result nor -1");
  }

  // Whether this thread's entries are in range. Entries past the last group may hold anything.
  template <class Index> DEV bool is_valid(RowIndex<Index> index) const {
    const i64 live_rows = end(groups - 1);
    bool valid = true;
#pragma unroll
    for (int first = 0; first < CtaRows; first += Threads) {
      const int row = min(int(blockIdx.x * CtaRows + first + threadIdx.x), rows - 1);
      const Index entry = index.fetch(row);
      valid &= (row >= live_rows) | (entry == -1) | (index.checked(entry) >= 0);
    }
    return valid;
  }
};
