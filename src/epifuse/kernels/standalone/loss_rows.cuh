// The two kernels on either side of the matmul that stores a cross-entropy's exponentials. That
// matmul stores exp(logit - target's logit), with 0 in the target's column, and sums each row.
// `codegen/standalone/loss_rows.py` generates their bodies. Runs on sm_80 and later.
#pragma once

#include "common/reducers.cuh"
#include "standalone/moe_rows.cuh"

// The run-time sizes and options. The matmul computes the first `body` classes, and a launch of
// `finish` takes the tokens from `first_token` on.
struct LossExtents {
  i64 tokens, classes, body, width, first_token, ignore_index, takes_mean, is_checked;
};

// What the kernels write. A pointer that says "or null" is null if nothing needs its values.
struct LossBuffers {
  float* shifts;   // each token's target logit, or +inf if the token is ignored
  i32* columns;    // each token's target, or -1 if it has none
  float* divisor;  // of the reduced loss
  float* sums;     // the matmul's sum of each row of the chunk
  float* factors;  // these turn the chunk's rows of exponentials into the logits' gradient
  bf16* scaled_x;  // the chunk's rows of x times their factors, or null
  float* losses;
  float* logsumexp;
};

// A row's softmax, as exponentials that are relative to a base.
struct RowSoftmax {
  float of_target, of_others;  // the target's exponential, and the sum of all the others
  float loss, logsumexp;
};

// `bias`, `class_weight` and `incoming` may have null data, and a `softcap` of 0 means no cap.
template <int Threads, int VectorWidth, class Bias, class ClassWeight> struct LossRows {
  static constexpr int WARPS = Threads / WARP_THREADS;
  // With a larger sum, the row's factor would bring `scaled_x` close to underflow. Such a row is
  // multiplied by `SHRINK`, which is exact.
  static constexpr float LARGE_SUM = 0x1p48f, SHRINK = 0x1p-80f;
  // With a larger sum, an exponential may have overflowed. Each one below `NEGLIGIBLE` is then
  // under 1/64 of the sum, and its rounding to bf16 hardly shows in a loss that is above 87.
  static constexpr float OVERFLOWING_SUM = 0x1p126f, NEGLIGIBLE = 0x1p120f;

  const LossExtents& extents;
  const float softcap;
  const Matrix<bf16> x, weight;
  const Matrix<Bias> bias;
  const Matrix<i64> target;
  const Matrix<ClassWeight> class_weight;
  const Matrix<float> incoming;
  const Matrix<bf16> exponentials;
  const LossBuffers out;
  const int warp = threadIdx.x / WARP_THREADS, lane = threadIdx.x % WARP_THREADS;

  static DEV float nan() { return __int_as_float(0x7FFFFFFF); }
  DEV bool is_class(i64 label) const { return u64(label) < u64(extents.classes); }

  // The weight of the loss of a token whose target is `label`.
  DEV float weight_of(i64 label) const {
    if (label == extents.ignore_index) return 0;
    if (!is_class(label)) return nan();
    return class_weight.data ? widen(class_weight(label)) : 1;
  }

  // One logit, after the bias and the cap. A whole warp calls this, and each lane gets the result.
  DEV float logit(u32 token, u32 column) const {
    Sum<float> sum;
#pragma unroll 4
    for (u32 k = lane * VectorWidth; k < u32(extents.width); k += WARP_THREADS * VectorWidth) {
      const auto left = load_vector<VectorWidth>(x.vector_at<VectorWidth>(token, k));
      const auto right = load_vector<VectorWidth>(weight.vector_at<VectorWidth>(column, k));
#pragma unroll
      for (int i = 0; i < VectorWidth; ++i)
        sum.total = fmaf(widen(left[i]), widen(right[i]), sum.total);
    }
    merge_lanes<WARP_THREADS, 1>(sum);
    const float biased = bias.data ? sum.total + widen(bias(column)) : sum.total;
    return softcap ? softcap * tanhf(biased * (1 / softcap)) : biased;
  }

  // The derivative of the cap, from a capped logit.
  DEV float slope(float capped) const {
    if (!softcap) return 1;
    const float tanh = capped * (1 / softcap);
    return maximum(1 - tanh * tanh, 0.0f);
  }

  // Merges the states of all the CTA's threads in a fixed order. Each thread gets the result.
  template <class Reducer> DEV float across_cta(Reducer state) const {
    merge_lanes<WARP_THREADS, 1>(state);
    auto& of_warps = shared_at<Array<Reducer, WARPS>>(0);
    __syncthreads();
    if (lane == 0) of_warps[warp] = state;
    __syncthreads();
    Reducer merged;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) merged.merge(of_warps[i]);
    return merged.total;
  }

  // The kernel before the matmul. The first CTA finds the divisor, and each warp of the others
  // takes one token.
  DEV void start() const {
    if (blockIdx.x == 0) return find_divisor();
    const i64 token = i64(blockIdx.x - 1) * WARPS + warp;
    if (token >= extents.tokens) return;
    const i64 label = target(token);
    const bool is_ignored = label == extents.ignore_index, counts = is_class(label) && !is_ignored;
    assert((counts || is_ignored || !extents.is_checked) &&
           "epifuse: a `target` is neither one of the classes nor `ignore_index`");
    float shift = counts ? logit(token, label) : nan();
    // A logit of +inf makes the loss NaN, as in PyTorch.
    if (shift == highest<float>()) shift = nan();
    if (lane > 0) return;
    out.shifts[token] = is_ignored ? highest<float>() : shift;
    out.columns[token] = counts ? label : -1;
  }

  DEV void find_divisor() const {
    Sum<float> sum;
    if (extents.takes_mean)
#pragma unroll 8
      for (i64 token = threadIdx.x; token < extents.tokens; token += Threads)
        sum.total += weight_of(target(token));
    const float total = across_cta(sum);
    if (threadIdx.x == 0) *out.divisor = extents.takes_mean ? total : 1;
  }

  // The kernel after the matmul, in which each CTA takes one token of the chunk.
  DEV void finish() const {
    const i64 token = extents.first_token + blockIdx.x, label = target(token);
    const float shift = out.shifts[token], divisor = *out.divisor;
    const int column = out.columns[token];
    bf16* row = &exponentials(blockIdx.x);

    float others = out.sums[blockIdx.x];
    if (extents.body < extents.classes) others += add_tail(row, token, column, shift);
    RowSoftmax softmax{1, others, log1pf(others), shift + log1pf(others)};
    if (isnan(shift) || column < 0) {
      // The row is all NaN, or it is ignored.
    } else if (!(others < OVERFLOWING_SUM)) {
      softmax = recompute(row, token, column, shift);
    } else if (others > LARGE_SUM) {
      shrink(row);
      softmax.of_target *= SHRINK;
      softmax.of_others *= SHRINK;
    }

    // With every target ignored the mean is NaN, but PyTorch's gradients are 0.
    const float token_weight = weight_of(label);
    float factor = divisor == 0 ? 0 : token_weight / divisor;
    if (incoming.data) factor *= incoming(token);
    factor /= softmax.of_target + softmax.of_others;
    // The target's entry is the row's largest, so the factor makes up for its rounding.
    const float entry = -softmax.of_others * slope(shift);
    const bf16 rounded = cast<bf16>(entry);
    if (entry < -0x1p-100f) factor *= entry / widen(rounded);
    const bool is_ignored = label == extents.ignore_index;
    if (is_ignored) factor = 0;

    __syncthreads();  // another thread may have written the target's entry
    if (threadIdx.x == 0) {
      if (column >= 0) row[column] = rounded;
      out.factors[blockIdx.x] = factor;
      out.losses[token] = (is_ignored ? 0 : softmax.loss * token_weight) / divisor;
      out.logsumexp[token] = softmax.logsumexp;
    }
    if (out.scaled_x) scale_x(token, factor);
  }

  // Stores the exponentials of the few classes after the body, and returns their sum.
  DEV float add_tail(bf16* row, u32 token, int column, float shift) const {
    Sum<float> sum;
    for (int i = extents.body + warp; i < extents.classes; i += WARPS) {
      const float value = logit(token, i), exponential = i == column ? 0 : expf(value - shift);
      if (lane > 0) continue;
      row[i] = cast<bf16>(exponential * slope(value));
      sum.total += exponential;
    }
    return across_cta(sum);
  }

  // A row is aligned and padded to whole vectors, whatever the layout of x.
  DEV void shrink(bf16* row) const {
    constexpr int WIDTH = 8;
    for (u32 first = threadIdx.x * WIDTH; first < u32(extents.classes); first += Threads * WIDTH) {
      auto values = load_vector<WIDTH>(row + first);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] = cast<bf16>(widen(values[i]) * SHRINK);
      store_vector(row + first, values, WIDTH);
    }
  }

  // Rewrites a row that has overflowed, relative to its largest logit.
  DEV RowSoftmax recompute(bf16* row, u32 token, int column, float shift) const {
    Amax<float> largest{shift};
    for_other_logits(row, token, column, shift,
                     [&](u32, float value) { largest.total = maximum(largest.total, value); });
    const float peak = across_cta(largest);
    Sum<float> sum;
    for_other_logits(row, token, column, shift, [&](u32 i, float value) {
      const float exponential = expf(value - peak);
      row[i] = cast<bf16>(exponential * slope(value));
      sum.total += exponential;
    });
    const float of_target = expf(shift - peak), of_others = across_cta(sum);
    const float log_total = logf(of_target + of_others);
    return {of_target, of_others, peak - shift + log_total, peak + log_total};
  }

  // Calls `visit(class, logit)` in one thread for each class but the target. A logit that matters
  // is computed again. Under a cap they all are, since the row also holds the cap's derivative.
  template <class Visit>
  DEV void for_other_logits(const bf16* row, u32 token, int column, float shift,
                            Visit visit) const {
    for (u32 first = warp * WARP_THREADS; first < u32(extents.classes); first += Threads) {
      const u32 i = first + lane;
      const bool is_other = i < u32(extents.classes) && i != u32(column);
      const float stored = is_other ? widen(row[i]) : 0;
      float value = shift + logf(stored);
      u32 lost = __ballot_sync(ALL_LANES, is_other && (softcap || !(stored < NEGLIGIBLE)));
      for (; lost; lost &= lost - 1) {
        const int owner = __ffs(lost) - 1;
        const float computed = logit(token, first + owner);
        if (lane == owner) value = computed;
      }
      if (is_other) visit(i, value);
    }
  }

  DEV void scale_x(u32 token, float factor) const {
    bf16* scaled = out.scaled_x + blockIdx.x * extents.width;
    for (u32 k = threadIdx.x * VectorWidth; k < u32(extents.width); k += Threads * VectorWidth) {
      auto values = load_vector<VectorWidth>(x.vector_at<VectorWidth>(token, k));
#pragma unroll
      for (int i = 0; i < VectorWidth; ++i) values[i] = cast<bf16>(widen(values[i]) * factor);
      store_vector(scaled + k, values, VectorWidth);
    }
  }
};
