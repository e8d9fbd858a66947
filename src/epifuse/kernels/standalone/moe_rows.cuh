// Sums and dot products of rows that indices choose. Runs on sm_80 and later.
#pragma once
#include "standalone/col_reduce.cuh"
#include "common/view.cuh"

struct MatrixStrides {
  i64 row, col;
};

template <class T> struct Matrix {
  T* data;
  MatrixStrides strides;

  DEV T& operator()(i64 row, i64 col = 0) const {
    return data[row * strides.row + col * strides.col];
  }
  template <int Run> DEV const T* run_at(u32 row, u32 col) const {
    return data + col * (Run > 1 ? 1 : strides.col) + row * strides.row;
  }
};

struct RowExtents {
  i64 out_rows, source_rows, width, choices, positions, col_chunks, strips;

  DEV bool has(i64 source_row) const { return u64(source_row) < u64(source_rows); }
};

// The positions of the terms that make one row of the result.
struct TermSpan {
  u32 begin, end;

  template <class Index> static DEV TermSpan segment(Matrix<Index> ends, i64 row, i64 positions) {
    const auto clamped = [&](i64 end) { return u32(min(max(end, i64(0)), positions)); };
    const u32 begin = row ? clamped(ends(row - 1)) : 0;
    return {begin, max(begin, clamped(ends(row)))};
  }
};

struct Term {
  i64 source_row;
  float weight = 1;
};

template <int Count> struct RowTotals {
  Array<float, Count> values{};

  DEV void merge(const RowTotals& other) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] += other.values[i];
  }
};

// A team is `Down` rows of `Lanes` threads, and makes one slab of one row of the result. A thread
// has `Runs` runs of its columns, and loads a `Batch` of terms before it adds any. A team with
// several rows is a whole CTA, and several of those, the strips, share a long sum.
template <int Run, int Runs, int Batch, int Lanes, int Down> struct RowSum {
  static constexpr u32 TRIP = Batch * Down, LEAST_TRIPS_PER_STRIP = 4;
  using Totals = RowTotals<Runs * Run>;
  const RowExtents& extents;
  const u32 col_chunks = extents.col_chunks, strips = Down > 1 ? extents.strips : 1;
  const u32 col_chunk = blockIdx.x % col_chunks, strip = blockIdx.x / col_chunks % strips;
  const u32 row = Down > 1 ? blockIdx.x / col_chunks / strips
                           : blockIdx.x / col_chunks * (blockDim.x / Lanes) + threadIdx.x / Lanes;

  DEV u32 col(int run) const {
    return ((col_chunk * Runs + run) * Lanes + threadIdx.x % Lanes) * Run;
  }

  // `term_at(position)` is called only within `span_of()`, and that only if `row` exists.
  template <class In, class Out, class SpanOf, class TermAt>
  DEV void run(Matrix<In> source, Out* out, SpanOf span_of, TermAt term_at, void* parts,
               u32* counters) const {
    if (row >= extents.out_rows) return;
    const TermSpan span = span_of();
    const u32 members =
        min(max((span.end - span.begin) / (TRIP * LEAST_TRIPS_PER_STRIP), 1u), strips);
    if (strip >= members) return;

    Totals totals;
    // From -0, a sum of one term is a copy of it.
#pragma unroll
    for (int i = 0; i < Runs * Run; ++i) totals.values[i] = span.begin < span.end ? -0.0f : 0.0f;
    const u32 down = Down > 1 ? threadIdx.x / Lanes : 0;
#pragma unroll 1
    for (u32 first = span.begin + strip * TRIP + down; first < span.end; first += members * TRIP)
      add_batch(totals, source, first, span.end, term_at);

    if constexpr (Down > 1) {
      const u64 group = u64(row) * col_chunks + col_chunk;
      Totals* own_parts = static_cast<Totals*>(parts) + group * strips * Lanes;
      if (!Lattice<Lanes, Down>::meet(totals, strip, members, own_parts, counters + group)) return;
    }
    store(out + row * extents.width, totals);
  }

  template <class In, class TermAt>
  DEV void add_batch(Totals& totals, Matrix<In> source, u32 first, u32 end, TermAt term_at) const {
    using Bits = typename Unit<Run * sizeof(In)>::Type;
    Term terms[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) terms[i] = term_at(min(first + i * Down, end - 1));
    Bits loaded[Batch][Runs] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const bool counts = (first + i * Down < end) & extents.has(terms[i].source_row);
      terms[i].weight = counts ? terms[i].weight : 1;  // a skipped one may be NaN
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        const In* from = source.template run_at<Run>(terms[i].source_row, col(run));
        if (counts & (col(run) < u32(extents.width)))
          loaded[i][run] = *reinterpret_cast<const Bits*>(from);
      }
    }
    keep_order();  // or ptxas would hold loads back, to save registers
#pragma unroll
    for (int i = 0; i < Batch; ++i)
#pragma unroll
      for (int j = 0; j < Runs * Run; ++j) {
        const In value = bit_cast<Array<In, Run>>(loaded[i][j / Run])[j % Run];
        totals.values[j] = fmaf(terms[i].weight, widen(value), totals.values[j]);
      }
  }

  template <class Out> DEV void store(Out* out_row, const Totals& totals) const {
    constexpr int PIECE = Run * sizeof(Out) > 16 ? Run / 2 : Run;
#pragma unroll
    for (int first = 0; first < Runs * Run; first += PIECE) {
      Array<Out, PIECE> values;
#pragma unroll
      for (int i = 0; i < PIECE; ++i) values[i] = cast<Out>(totals.values[first + i]);
      if (col(first / Run) < u32(extents.width))
        store_run(out_row + col(first / Run) + first % Run, values, PIECE);
    }
  }
};

// `Lanes` threads of a warp multiply a row of `left` with the row of `source` that a slot names.
template <int Run, int Batch, int Lanes, class In, class Left, class Index, class Out>
DEV void dot_rows(const RowExtents& extents, Matrix<In> source, Matrix<Left> left,
                  Matrix<Index> slots, Out* out) {
  const u64 team = u64(blockIdx.x) * (blockDim.x / Lanes) + threadIdx.x / Lanes;
  const i64 row = team / extents.choices;
  const i64 slot = row < extents.out_rows ? slots(row, team % extents.choices) : -1;
  const u32 width = extents.has(slot) ? extents.width : 0;
  Sum<float> sum;
#pragma unroll 1
  for (u32 first = threadIdx.x % Lanes * Run; first < width; first += Batch * Lanes * Run) {
    Array<In, Run> chosen[Batch];
    Array<Left, Run> own[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const u32 col = min(first + i * Lanes * Run, width - Run);
      chosen[i] = load_run<Run>(source.template run_at<Run>(slot, col));
      own[i] = load_run<Run>(left.template run_at<Run>(row, col));
    }
    keep_order();
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      if (first + i * Lanes * Run < width)
#pragma unroll
        for (int j = 0; j < Run; ++j)
          sum.total = fmaf(widen(chosen[i][j]), widen(own[i][j]), sum.total);
  }
  merge_lanes<Lanes, 1>(sum);
  if (row < extents.out_rows && threadIdx.x % Lanes == 0) out[team] = cast<Out>(sum.total);
}
