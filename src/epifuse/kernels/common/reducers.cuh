// The running state of each reduction. One takes a few values at a time, and merges with another.
// `padding` is a value that changes nothing.
#pragma once
#include "common/math.cuh"

template <class T> constexpr T HIGHEST = T(~0ull >> (65 - 8 * sizeof(T)));

template <class T> DEV T highest() {
  if constexpr (same_type<T, float>) return __int_as_float(0x7F800000);
  else return HIGHEST<T>;
}
template <class T> DEV T lowest() { return -highest<T>() - !same_type<T, float>; }

#define FOLD(NAME, PADDING, JOIN)                                                       \
  template <class T> struct NAME {                                                      \
    using Value = T;                                                                    \
    static constexpr int KEEP = 1;                                                      \
    T total = padding();                                                                \
                                                                                        \
    static DEV T padding() { return PADDING; }                                          \
    static DEV T join(T x, T y) { return JOIN; }                                        \
    template <int Count> DEV void add(const Array<T, Count>& values) {                  \
      _Pragma("unroll") for (int i = 0; i < Count; ++i) total = join(total, values[i]); \
    }                                                                                   \
    DEV void merge(const NAME& other) { total = join(total, other.total); }             \
    DEV T result(int) const { return total; }                                           \
  }
FOLD(Sum, 0, x + y);
FOLD(Prod, 1, x* y);
FOLD(Amax, lowest<T>(), maximum(x, y));
FOLD(Amin, highest<T>(), minimum(x, y));

// The sum of exponentials, held relative to the largest value so far.
template <class T> struct Logsumexp {
  using Value = T;
  static constexpr int KEEP = 1;
  T peak = padding(), total = 0;

  static DEV T padding() { return lowest<T>(); }
  DEV T base() const { return fabsf(peak) == highest<T>() ? 0 : peak; }

  DEV void raise(T candidate) {
    const T before = peak;
    peak = maximum(peak, candidate);
    total *= fast::exp(before - base());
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

// The largest `Keep` values, in falling order. Sorting networks need no run-time register index.
template <class T, int Keep, int Levels> struct Top {
  using Value = T;
  static constexpr int KEEP = Keep, SIZE = 1 << Levels;
  T best[SIZE];

  DEV Top() {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) best[i] = padding();
  }
  static DEV T padding() { return lowest<T>(); }

  DEV void order(int i, int j) {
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

  // Batcher's odd-even merge sort of the first `count`.
  DEV void sort(int count) {
#pragma unroll
    for (int level = 0; level < Levels; ++level)
#pragma unroll
      for (int round = 0; round < Levels; ++round)
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
          const int run = 1 << level, gap = run >> round, start = gap % run;
          if (gap && i >= start && i + gap < count && !((i - start) & gap) &&
              (i ^ (i + gap)) < 2 * run)
            order(i, i + gap);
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

  // The larger of each value and its mirror in the other list are the best, and form a valley.
  DEV void merge(const Top& other) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) best[i] = maximum(best[i], other.best[SIZE - 1 - i]);
#pragma unroll
    for (int level = Levels - 1; level >= 0; --level)
#pragma unroll
      for (int i = 0; i < SIZE; ++i)
        if (!(i >> level & 1)) order(i, i + (1 << level));
  }
  DEV T result(int rank) const { return best[rank]; }
};

template <class State> using Words = Array<u32, sizeof(State) / 4>;

template <class State> DEV State from_lane_across(int distance, const State& own) {
  auto words = bit_cast<Words<State>>(own);
#pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i)
    words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
  return bit_cast<State>(words);
}

// Merges the states of `Lanes` lanes that are `Stride` apart. All of them get the result.
template <int Lanes, int Stride, class Reducer> DEV void merge_lanes(Reducer& state) {
#pragma unroll
  for (int distance = Stride; distance < Lanes * Stride; distance *= 2)
    state.merge(from_lane_across(distance, state));
}

// The same for `Count` states, whose results are dealt out among the lanes in order. Each step
// gives half of them away, so there are fewer shuffles than states. With more lanes than states,
// neighbours get the same one.
template <int Lanes, int Stride, class Reducer, int Count>
DEV auto merge_and_deal(int lane, Array<Reducer, Count> states) {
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
      kept[i].merge(from_lane_across(DISTANCE, upper ? Reducer(low) : Reducer(high)));
    }
    return merge_and_deal<Lanes / 2, Stride>(lane, kept);
  }
}
