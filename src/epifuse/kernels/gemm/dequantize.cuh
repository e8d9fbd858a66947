// Narrow codes to 16-bit floats, a pair at a time. A pair's `codes` are the lowest bits of a word,
// whose other bits are zero, or they lie `Apart`.
//
// An element's `pair<T>` gives both values plus its `EXCESS<T>`, exactly, if it `FITS<T>`. Some
// also have a `tiny_pair<T>`, which takes no arithmetic: both values plus `TINY_EXCESS`, as
// subnormals, and so times 2 to the power of `-TINY_EXPONENT<T>`.
#pragma once
#include "gemm/scales.cuh"
#include "epilogue/staging.cuh"

constexpr u32 BOTH_HALVES = 0x00010001;

// Arithmetic on the two 16-bit floats in a word.
template <class T> struct Halves;
#define HALVES(T, MANTISSA, EXPONENT_BIAS)                                                \
  template <> struct Halves<T> {                                                          \
    static constexpr int MANTISSA_BITS = MANTISSA, BIAS = EXPONENT_BIAS;                  \
    static constexpr u32 power_of_two(int exponent) {                                     \
      return (exponent + BIAS << MANTISSA_BITS) * BOTH_HALVES;                            \
    }                                                                                     \
    /* Its lowest bit is worth 1, so a small integer can be written into its mantissa. */ \
    static constexpr u32 COUNTER = (MANTISSA + BIAS << MANTISSA) * BOTH_HALVES;           \
                                                                                          \
    static DEV u32 of(float x, float y) { return bit_cast<u32>(pack<T>(x, y)); }          \
    static DEV u32 subtract(u32 x, u32 y) {                                               \
      asm("sub.rn." #T "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                              \
      return x;                                                                           \
    }                                                                                     \
    static DEV u32 multiply(u32 x, u32 y) {                                               \
      asm("mul.rn." #T "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                              \
      return x;                                                                           \
    }                                                                                     \
    static DEV u32 multiply_add(u32 x, u32 y, u32 z) {                                    \
      asm("fma.rn." #T "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));                  \
      return x;                                                                           \
    }                                                                                     \
  }
HALVES(bf16, 7, 127);
HALVES(f16, 10, 15);

// `bits & mask ^ flips`, which the compiler would make two instructions of.
DEV u32 masked(u32 bits, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// The bits of `inside` where `mask` has ones, and elsewhere those of `outside`.
DEV u32 blended(u32 outside, u32 inside, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xD8;" : "+r"(outside) : "r"(inside), "r"(mask));
  return outside;
}

// Of a word's eight 4-bit codes, the one at `index` and the one four further on.
struct Apart {
  u32 word;
  int index;
};

template <int Bits> struct Element {
  static constexpr int BITS = Bits;
  template <class T> static constexpr bool FITS = true;
  template <class T> static constexpr int EXCESS = 0;
  template <class T> static constexpr int TINY_EXPONENT = 0;
  static constexpr int TINY_EXCESS = 0;

  // Each code at that `bit` of a half, among other bits.
  static DEV u32 spread(u32 codes, int bit = 0) {
    if constexpr (Bits == 8) return __byte_perm(codes, 0, 0x4140) << bit;
    return (Bits == 4 ? codes * 0x1001 : codes | codes << (16 - Bits)) << bit;
  }
  static DEV u32 spread(Apart codes, int bit = 0) {
    const int up = bit - 4 * codes.index;
    return up < 0 ? codes.word >> -up : codes.word << up;
  }
  // How many bits higher than usual a tiny pair lies.
  template <class Codes> static DEV int tiny_lift(Codes) { return 0; }
};

template <bool Signed> struct Nibble : Element<4> {
  template <class T> static constexpr int EXCESS = (1 << Halves<T>::MANTISSA_BITS) + 8 * Signed;
  template <class T>
  static constexpr int TINY_EXPONENT = Halves<T>::BIAS - 1 + Halves<T>::MANTISSA_BITS;
  static constexpr int TINY_EXCESS = 8 * Signed;

  // Subnormals count on evenly through the lowest exponent, so an upper nibble needs no shift.
  using Element::tiny_lift;
  static DEV int tiny_lift(Apart codes) { return codes.index % 2 * 4; }

  template <class T, class Codes> static DEV u32 tiny_pair(Codes codes) {
    const int bit = tiny_lift(codes);
    return masked(spread(codes, bit), 0xF * BOTH_HALVES << bit, TINY_EXCESS * BOTH_HALVES << bit);
  }
  template <class T, class Codes> static DEV u32 pair(Codes codes) {
    return masked(spread(codes), 0xF * BOTH_HALVES, Halves<T>::COUNTER + 8 * Signed * BOTH_HALVES);
  }
};

// The sign bit is worth -128, which bf16's mantissa has no room for.
struct SignedByte : Element<8> {
  template <class T> static DEV u32 pair(u32 codes) {
    return Halves<T>::subtract(masked(spread(codes), 0x7F * BOTH_HALVES, Halves<T>::COUNTER),
                               masked(spread(codes), 0x80 * BOTH_HALVES, Halves<T>::COUNTER));
  }
};

// Its bits go to the same fields of the wide type, subnormals too, and a factor mends the bias.
template <int Bits, int MantissaBits, int Bias> struct SmallFloat : Element<Bits> {
  template <class T> static constexpr int TINY_EXPONENT = Halves<T>::BIAS - Bias;

  template <class T, class Codes> static DEV u32 tiny_pair(Codes codes) {
    constexpr int SHIFT = Halves<T>::MANTISSA_BITS - MantissaBits;
    constexpr u32 SIZES = ((1 << (Bits - 1)) - 1 << SHIFT) * BOTH_HALVES;
    constexpr u32 SIGNS = 0x8000 * BOTH_HALVES;
    using Self = Element<Bits>;
    if constexpr (same_type<Codes, Apart> && same_type<T, bf16>) {
      // The fields of a byte's two codes do not meet, so both are arranged at once.
      const Apart upper{codes.word, codes.index | 1};
      const u32 both = blended(Self::spread(upper, SHIFT), Self::spread(upper, 16 - Bits),
                               SIGNS | SIGNS >> Bits);
      return both << (upper.index - codes.index) * Bits & (SIZES | SIGNS);
    } else {
      return masked(Self::spread(codes, SHIFT), SIZES, Self::spread(codes, 16 - Bits) & SIGNS);
    }
  }
  template <class T, class Codes> static DEV u32 pair(Codes codes) {
    return Halves<T>::multiply(tiny_pair<T>(codes), Halves<T>::power_of_two(TINY_EXPONENT<T>));
  }
};

template <class Type> struct Fp8 : Element<8> {
  template <class T> static constexpr bool FITS = same_type<T, f16>;

  template <class T> static DEV u32 pair(u32 codes) {
    if constexpr (same_type<Type, e5m2>) return __byte_perm(codes, 0, 0x1404);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(u16(codes)));
    return codes;
  }
};

// The warp holds the table, twice over, since a shuffle reads five bits of its index.
template <const float* Values> struct CodeTable : Element<4> {
  template <class T> static constexpr bool FITS = false;
  const float own = Values[threadIdx.x % 16];
};

template <class Kind, class Codes> DEV Pair<float> floats_of(const Kind&, Codes codes) {
  constexpr int EXCESS = Kind::template EXCESS<f16>;
  const auto halves = bit_cast<Pair<f16>>(Kind::template pair<f16>(codes));
  return {widen(halves.first) - EXCESS, widen(halves.second) - EXCESS};
}
template <const float* Values, class Codes>
DEV Pair<float> floats_of(const CodeTable<Values>& table, Codes codes) {
  const auto value = [&](u32 code) { return __shfl_sync(ALL_LANES, table.own, code); };
  if constexpr (same_type<Codes, u32>) return {value(codes), value(codes >> 4)};
  else return {value(table.spread(codes)), value(table.spread(codes, -16))};
}

// Of one code, for threads that may have diverged.
template <class Kind> DEV float value_of(Kind element, u32 code) {
  return floats_of(element, code).first;
}
template <const float* Values> DEV float value_of(CodeTable<Values>, u32 code) {
  return Values[code];
}

// Gives `(code - zero) * scale`, rounded to `T` once. Where 16-bit arithmetic can do that, it takes
// half the instructions.
template <class Kind, class T, class Scale, class Zero> struct Dequantizer {
  using Value = T;
  using Math = Halves<T>;
  static constexpr int BITS = Kind::BITS, EXCESS = Kind::template EXCESS<T>;
  static constexpr bool SCALED = !same_type<Scale, Absent>, SHIFTED = !same_type<Zero, Absent>;
  static constexpr bool SCALE_FITS = !SCALED || same_type<Scale, T> || same_type<Scale, e4m3> ||
                                     (same_type<Scale, e8m0> && same_type<T, bf16>);
  // bf16 has the range of fp32, so two terms hold any other scale well enough.
  static constexpr bool IN_HALVES =
      Kind::template FITS<T> && sizeof(Zero) == 1 && (SCALE_FITS || same_type<T, bf16>);
  // bf16 arithmetic is what limits decoding. One instruction does it all if the scale takes over
  // the tiny pair's exponent. So that this factor stays finite, the values are decoded "shrunk" by
  // 2^-SHRINKING, and the sums `grow` back afterwards. They lose nothing above 2^-126.
  static constexpr int TINY_EXPONENT = Kind::template TINY_EXPONENT<T>, SHRINKING = 14;
  static constexpr bool SHRINKS =
      same_type<T, bf16> && TINY_EXPONENT && SCALED && IN_HALVES && SCALE_FITS;
  // Shrinking is exact for the scales of the 64 binades below 2^END_EXPONENT, which include every
  // e4m3 scale. A main loop that meets any other grows its sums, and goes on without shrinking.
  static constexpr int END_EXPONENT = 128 - TINY_EXPONENT + SHRINKING;
  static constexpr bool CHECKS_SCALES = SHRINKS && !same_type<Scale, e4m3>;

  const Kind element{};

  template <class Sums> static DEV void grow(Sums& sums) {
#pragma unroll
    for (int i = 0; i < SHRINKS * Sums::MMA_TILES * Sums::MMA_TILE_VALUES; ++i)
      sums.values[i / Sums::MMA_TILE_VALUES][i % Sums::MMA_TILE_VALUES] *= float(1 << SHRINKING);
  }

  // Whether shrinking is exact for all the scales that a lane of the `BlockStream` holds. Counted
  // from the lowest of the 64 binades, a good exponent has neither of its upper two bits set. Only
  // a bad one borrows from its neighbour, so one subtraction serves all the scales in a word.
  template <class Stream> static DEV bool can_shrink(const Stream& stream) {
    return can_shrink<Stream>(stream.held);
  }
  // The check before a tile's first step also reads the scales that are fetched ahead. Otherwise
  // ptxas would move their loads behind the check, and the tile would wait for memory twice.
  template <class Stream> static DEV bool can_start_shrunk(const Stream& stream) {
    return can_shrink<Stream>(stream.held) & can_shrink<Stream>(stream.ahead);
  }
  template <class Stream> static DEV bool can_shrink(const typename Stream::Words& scales) {
    constexpr int USED_BITS = 8 * sizeof(Scale) * Stream::RUN;
    constexpr u32 ONES = same_type<Scale, bf16> ? BOTH_HALVES << 7 : 0x01010101;
    u32 offsets = 0;
#pragma unroll
    for (const auto& row : scales.words)
#pragma unroll
      for (const u32 word : row) offsets |= word - (127 + END_EXPONENT - 64) * ONES;
    return !(offsets & 0xC0 * ONES & ~0u >> (32 - USED_BITS));
  }

  static DEV u32 times_power_of_two(Scale scale, int exponent, float weight = 1) {
    if constexpr (same_type<Scale, e8m0> && !Kind::TINY_EXCESS) {
      return (scale.bits + exponent) * (BOTH_HALVES << 7);
    } else {
      const float product = value_or(scale, 1) * (weight * __uint_as_float(127 + exponent << 23));
      return Math::of(product, product);
    }
  }

  template <bool Shrunk, class Codes>
  DEV u32 pair(Codes codes, Scale given_scale, Zero given_zero) const {
    const float scale = value_or(given_scale, 1), zero = value_or(given_zero, 0);
    if constexpr (Shrunk) {
      const u32 values = Kind::template tiny_pair<T>(codes);
      const int exponent = TINY_EXPONENT - SHRINKING - Kind::tiny_lift(codes);
      if constexpr (SHIFTED) {
        const float excess = (zero + Kind::TINY_EXCESS) * (-1.0f / (1 << SHRINKING));
        return Math::multiply(
            Math::multiply_add(values, Math::power_of_two(exponent), Math::of(excess, excess)),
            Math::of(scale, scale));
      }
      const u32 factor = times_power_of_two(given_scale, exponent);
      if constexpr (!Kind::TINY_EXCESS) return Math::multiply(values, factor);
      const u32 excess = times_power_of_two(given_scale, -SHRINKING, -Kind::TINY_EXCESS);
      return Math::multiply_add(values, factor, excess);
    } else if constexpr (IN_HALVES) {
      u32 values = Kind::template pair<T>(codes);
      if constexpr (SHIFTED || EXCESS)
        values = Math::subtract(values, Math::of(zero + EXCESS, zero + EXCESS));
      const u32 head = Math::of(scale, scale);
      if constexpr (SCALE_FITS) return SCALED ? Math::multiply(values, head) : values;
      const float rest = scale - widen(bit_cast<Pair<T>>(head).first);
      return Math::multiply_add(values, head, Math::multiply(values, Math::of(rest, rest)));
    } else {
      const Pair<float> values = floats_of(element, codes);
      return Math::of((values.first - zero) * scale, (values.second - zero) * scale);
    }
  }
};
