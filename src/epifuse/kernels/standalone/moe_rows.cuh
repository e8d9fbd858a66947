// The mixture-of-experts row kernels: weighted sums and dot products of rows that indices choose.
// They combine the experts' outputs, and compute the gradients of gathering and combining.
// `codegen/standalone/moe_rows.py` generates their bodies. Runs on sm_80 and later.
#pragma once

#include "common/view.cuh"
#include "standalone/col_reduce.cuh"

struct MatrixStrides {
  i64 row, col;
};

// A strided matrix in global memory.
template <class T> struct Matrix {
  T* data;
  MatrixStrides strides;

  DEV T& operator()(i64 row, i64 col = 0) const {
    return data[row * strides.row + col * strides.col];
  }
  // The address of the vector at `col`. A vector wider than one element implies a column stride of
  // 1.
  template <int VectorWidth> DEV const T* vector_at(u32 row, u32 col) const {
    return data + col * (VectorWidth > 1 ? 1 : strides.col) + row * strides.row;
  }
};

// The run-time sizes. Each token has `choices` experts, and `positions` counts all the terms.
struct RowExtents {
  i64 out_rows, source_rows, width, choices, positions, col_chunks, row_chunks;

  DEV bool has(i64 source_row) const { return u64(source_row) < u64(source_rows); }
};

// The range of positions whose terms add up to one row of the result.
struct TermSpan {
  u32 begin, end;

  // The span of `row` where `ends` holds cumulative counts. Bad ends are clamped to `positions`.
  template <class Index> static DEV TermSpan segment(Matrix<Index> ends, i64 row, i64 positions) {
    const auto clamped = [&](i64 end) { return u32(min(max(end, i64(0)), positions)); };
    const u32 begin = row ? clamped(ends(row - 1)) : 0;
    return {begin, max(begin, clamped(ends(row)))};
  }
};

// One term of a sum: a row of the input, and its weight.
struct Term {
  i64 source_row;
  float weight = 1;
};

// A thread's running sums, with the `merge` that `ThreadGrid` needs.
template <int Count> struct RowTotals {
  Array<float, Count> values{};

  DEV void merge(const RowTotals& other) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] += other.values[i];
  }
};

// Sums weighted rows. `Down` rows of `Lanes` threads compute one chunk of the columns of one result
// row. A thread has `Vectors` vectors of `VectorWidth` columns, and loads a `Batch` of terms before
// it adds any. If `Down` is above 1, those threads are a whole CTA, and up to `row_chunks` CTAs
// share a long sum.
template <int VectorWidth, int Vectors, int Batch, int Lanes, int Down> struct RowSum {
  static constexpr u32 TERMS_PER_TRIP = Batch * Down, LEAST_TRIPS_PER_CTA = 4;
  using Totals = RowTotals<Vectors * VectorWidth>;
  const RowExtents& extents;
  const u32 col_chunks = extents.col_chunks, row_chunks = Down > 1 ? extents.row_chunks : 1;
  const u32 col_chunk = blockIdx.x % col_chunks, row_chunk = blockIdx.x / col_chunks % row_chunks;
  const u32 row = Down > 1 ? blockIdx.x / col_chunks / row_chunks
                           : blockIdx.x / col_chunks * (blockDim.x / Lanes) + threadIdx.x / Lanes;

  DEV u32 col(int vector) const {
    return ((col_chunk * Vectors + vector) * Lanes + threadIdx.x % Lanes) * VectorWidth;
  }

  // `span_of()` gives the row's `TermSpan`, and is called only if `row` exists. `term_at(position)`
  // gives a `Term`, and is called only within that span.
  template <class In, class Out, class SpanOf, class TermAt>
  DEV void run(Matrix<In> source, Out* out, SpanOf span_of, TermAt term_at, void* partials,
               u32* semaphores) const {
    if (row >= extents.out_rows) return;
    const TermSpan span = span_of();
    const u32 members =
        min(max((span.end - span.begin) / (TERMS_PER_TRIP * LEAST_TRIPS_PER_CTA), 1u), row_chunks);
    if (row_chunk >= members) return;

    Totals totals;
    // A sum that starts from -0 copies a single term exactly, including the sign of a zero.
#pragma unroll
    for (int i = 0; i < Vectors * VectorWidth; ++i)
      totals.values[i] = span.begin < span.end ? -0.0f : 0.0f;
    const u32 down = Down > 1 ? threadIdx.x / Lanes : 0;
#pragma unroll 1
    for (u32 first = span.begin + row_chunk * TERMS_PER_TRIP + down; first < span.end;
         first += members * TERMS_PER_TRIP)
      add_batch(totals, source, first, span.end, term_at);

    if constexpr (Down > 1) {
      const u64 group = u64(row) * col_chunks + col_chunk;
      Totals* row_partials = static_cast<Totals*>(partials) + group * row_chunks * Lanes;
      if (!ThreadGrid<Lanes, Down>::reduce_across_ctas(totals, row_chunk, members, row_partials,
                                                       semaphores + group))
        return;
    }
    store(out + row * extents.width, totals);
  }

  template <class In, class TermAt>
  DEV void add_batch(Totals& totals, Matrix<In> source, u32 first, u32 end, TermAt term_at) const {
    using Bits = typename VectorBits<VectorWidth * sizeof(In)>::Type;
    Term terms[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) terms[i] = term_at(min(first + i * Down, end - 1));
    Bits loaded[Batch][Vectors] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const bool is_valid = (first + i * Down < end) & extents.has(terms[i].source_row);
      terms[i].weight = is_valid ? terms[i].weight : 1;  // a skipped weight may be NaN
#pragma unroll
      for (int vector = 0; vector < Vectors; ++vector) {
        const In* from = source.template vector_at<VectorWidth>(terms[i].source_row, col(vector));
        if (is_valid & (col(vector) < u32(extents.width)))
          loaded[i][vector] = *reinterpret_cast<const Bits*>(from);
      }
    }
    keep_order();  // or ptxas would hold loads back, to save registers
#pragma unroll
    for (int i = 0; i < Batch; ++i)
#pragma unroll
      for (int j = 0; j < Vectors * VectorWidth; ++j) {
        const In value =
            bit_cast<Array<In, VectorWidth>>(loaded[i][j / VectorWidth])[j % VectorWidth];
        totals.values[j] = fmaf(terms[i].weight, widen(value), totals.values[j]);
      }
  }

  template <class Out> DEV void store(Out* out_row, const Totals& totals) const {
    constexpr int PIECE = VectorWidth * sizeof(Out) > 16 ? VectorWidth / 2 : VectorWidth;
#pragma unroll
    for (int first = 0; first < Vectors * VectorWidth; first += PIECE) {
      Array<Out, PIECE> values;
#pragma unroll
      for (int i = 0; i < PIECE; ++i) values[i] = cast<Out>(totals.values[first + i]);
      if (col(first / VectorWidth) < u32(extents.width))
        store_vector(out_row + col(first / VectorWidth) + first % VectorWidth, values, PIECE);
    }
  }
};

// For each row of `left` and each of its `slots`, computes the dot product with the row of `source`
// that the slot names, or 0 if the slot is out of range. `Lanes` threads of a warp share each one.
template <int VectorWidth, int Batch, int Lanes, class In, class Left, class Index, class Out>
DEV void dot_rows(const RowExtents& extents, Matrix<In> source, Matrix<Left> left,
                  Matrix<Index> slots, Out* out) {
  const u64 out_index = u64(blockIdx.x) * (blockDim.x / Lanes) + threadIdx.x / Lanes;
  const i64 row = out_index / extents.choices;
  const i64 slot = row < extents.out_rows ? slots(row, out_index % extents.choices) : -1;
  const u32 width = extents.has(slot) ? extents.width : 0;
  Sum<float> sum;
#pragma unroll 1
  for (u32 first = threadIdx.x % Lanes * VectorWidth; first < width;
       first += Batch * Lanes * VectorWidth) {
    Array<In, VectorWidth> source_values[Batch];
    Array<Left, VectorWidth> left_values[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const u32 col = min(first + i * Lanes * VectorWidth, width - VectorWidth);
      source_values[i] =
          load_vector<VectorWidth>(source.template vector_at<VectorWidth>(slot, col));
      left_values[i] = load_vector<VectorWidth>(left.template vector_at<VectorWidth>(row, col));
    }
    keep_order();
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      if (first + i * Lanes * VectorWidth < width)
#pragma unroll
        for (int j = 0; j < VectorWidth; ++j)
          sum.total = fmaf(widen(source_values[i][j]), widen(left_values[i][j]), sum.total);
  }
  merge_lanes<Lanes, 1>(sum);
  if (row < extents.out_rows && threadIdx.x % Lanes == 0) out[out_index] = cast<Out>(sum.total);
}
