// Reducers, which hold the running state of a reduction, and the warp shuffles that merge them. The
// GEMM epilogue and the standalone kernels share them. Every reducer has these members:
// - `padding()` is the identity, a value that can be added without changing the result.
// - `add(values)` takes in a few values, and `merge(other)` takes in another reducer's state.
// - `result(rank)` gives one of the `KEEP` results. Only top-k keeps more than one.
#pragma once

#include "common/math.cuh"

template <class T> constexpr T HIGHEST = T(~0ull >> (65 - 8 * sizeof(T)));

// The largest and smallest values of a type, which are the infinities for float.
template <class T> DEV T highest() {
  if constexpr (same_type<T, float>) return __int_as_float(0x7F800000);
  else return HIGHEST<T>;
}
template <class T> DEV T lowest() { return -highest<T>() - !same_type<T, float>; }

// Defines a reducer whose whole state is one value, which the expression `COMBINE` of x and y
// updates.
#define FOLD(NAME, PADDING, COMBINE)                                                       \
  template <class T> struct NAME {                                                         \
    using Value = T;                                                                       \
    static constexpr int KEEP = 1;                                                         \
    T total = padding();                                                                   \
                                                                                           \
    static DEV T padding() { return PADDING; }                                             \
    static DEV T combine(T x, T y) { return COMBINE; }                                     \
    template <int Count> DEV void add(const Array<T, Count>& values) {                     \
      _Pragma("unroll") for (int i = 0; i < Count; ++i) total = combine(total, values[i]); \
    }                                                                                      \
    DEV void merge(const NAME& other) { total = combine(total, other.total); }             \
    DEV T result(int) const { return total; }                                              \
  }
FOLD(Sum, 0, x + y);
FOLD(Prod, 1, x* y);
FOLD(Amax, lowest<T>(), maximum(x, y));
FOLD(Amin, highest<T>(), minimum(x, y));

// Online log-sum-exp. `total` is the sum of exponentials relative to `peak`, the largest value so
// far.
template <class T> struct Logsumexp {
  using Value = T;
  static constexpr int KEEP = 1;
  T peak = padding(), total = 0;

  static DEV T padding() { return lowest<T>(); }
  // The value to subtract before exponentiating. Subtracting an infinite peak would give NaN.
  DEV T base() const { return fabsf(peak) == highest<T>() ? 0 : peak; }

  // Raises the peak to `candidate` if that is larger, and rescales the total to match.
  DEV void raise(T candidate) {
    const T old_peak = peak;
    peak = maximum(peak, candidate);
    total *= fast::exp(old_peak - base());
  }
  template <int Count> DEV void add(const Array<T, Count>& values) {
    Amax<T> largest;
    largest.add(values);
    raise(largest.total);
#pragma unroll
    for (int i = 0; i < Count; ++i) total += fast::exp(values[i] - base());
  }
  DEV void merge(const Logsumexp& other) {
    raise(other.peak);
    total += other.total * fast::exp(other.peak - base());
  }
  DEV T result(int) const { return base() + logf(total); }
};

// Top-k: the largest `Keep` values, in descending order. The list is padded to 2^`Levels` entries
// and sorted by sorting networks, because registers cannot be indexed at run time.
template <class T, int Keep, int Levels> struct Top {
  using Value = T;
  static constexpr int KEEP = Keep, SIZE = 1 << Levels;
  T best[SIZE];

  DEV Top() {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) best[i] = padding();
  }
  static DEV T padding() { return lowest<T>(); }

  // Compare-and-swap: leaves the larger of the two entries at `i`.
  DEV void compare_swap(int i, int j) {
    const T first = best[i], second = best[j];
    if constexpr (same_type<T, float>) {
      best[i] = maximum(first, second);  // so NaN rises to the top
      best[j] = fminf(first, second);
    } else {
      const bool swap = second > first;
      best[i] = swap ? second : first;
      best[j] = swap ? first : second;
    }
  }

  // Sorts the first `count` entries by Batcher's odd-even merge sort.
  DEV void sort(int count) {
#pragma unroll
    for (int level = 0; level < Levels; ++level)
#pragma unroll
      for (int round = 0; round < Levels; ++round)
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
          const int sorted = 1 << level, gap = sorted >> round, start = gap % sorted;
          if (gap && i >= start && i + gap < count && !((i - start) & gap) &&
              (i ^ (i + gap)) < 2 * sorted)
            compare_swap(i, i + gap);
        }
  }

  template <int Count> DEV void add(const Array<T, Count>& values) {
#pragma unroll
    for (int first = 0; first < Count; first += SIZE) {
      Top batch;
#pragma unroll
      for (int i = 0; i < SIZE; ++i)
        if (first + i < Count) batch.best[i] = values[first + i];
      batch.sort(min(SIZE, Count - first));
      merge(batch);
    }
  }

  // A bitonic merge. Taking the larger of each entry and its mirror image in the other list keeps
  // the best half of both lists as a bitonic sequence, which the remaining steps sort.
  DEV void merge(const Top& other) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) best[i] = maximum(best[i], other.best[SIZE - 1 - i]);
#pragma unroll
    for (int level = Levels - 1; level >= 0; --level)
#pragma unroll
      for (int i = 0; i < SIZE; ++i)
        if (!(i >> level & 1)) compare_swap(i, i + (1 << level));
  }
  DEV T result(int rank) const { return best[rank]; }
};

// A state as the 32-bit words that shuffles and cluster stores move.
template <class State> using Words = Array<u32, sizeof(State) / 4>;

// Returns the `state` of the lane whose index is this lane's XOR `distance`.
template <class State> DEV State shuffle_xor(int distance, const State& state) {
  auto words = bit_cast<Words<State>>(state);
#pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i)
    words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
  return bit_cast<State>(words);
}

// All-reduces the states of `Lanes` lanes that are `Stride` apart, so every lane gets the result.
template <int Lanes, int Stride, class Reducer> DEV void merge_lanes(Reducer& state) {
#pragma unroll
  for (int distance = Stride; distance < Lanes * Stride; distance *= 2)
    state.merge(shuffle_xor(distance, state));
}

// Reduce-scatters `Count` states over `Lanes` lanes that are `Stride` apart: the lanes get
// consecutive shares of the results. Each step gives half of a lane's states away, so there are
// fewer shuffles than states. With more lanes than states, adjacent lanes get the same result.
template <int Lanes, int Stride, class Reducer, int Count>
DEV auto reduce_scatter_lanes(int lane, Array<Reducer, Count> states) {
  static_assert((Count & (Count - 1)) == 0);
  if constexpr (Lanes == 1 || Count == 1) {
    merge_lanes<Lanes, Stride>(states[0]);
    return states;
  } else {
    constexpr int HALF = Count / 2, DISTANCE = Lanes / 2 * Stride;
    const bool upper = lane & DISTANCE;
    Array<Reducer, HALF> kept;
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const Reducer low = states[i], high = states[HALF + i];
      kept[i] = upper ? Reducer(high) : Reducer(low);
      kept[i].merge(shuffle_xor(DISTANCE, upper ? Reducer(low) : Reducer(high)));
    }
    return reduce_scatter_lanes<Lanes / 2, Stride>(lane, kept);
  }
}
