// Dequantizes low-precision codes to 16-bit floats in registers, two at a time. The mixed-input and
// small-M main loops use it, as does the standalone dequantize kernel. The two `codes` are either
// the lowest bits of a word whose other bits are zero, or two nibbles that lie `Apart`.
//
// Each code format derives from `Element`, and describes its conversion to the 16-bit type T:
// - `pair<T>(codes)` gives both values plus `EXCESS<T>`, exactly. It is valid only if `FITS<T>`.
// - `subnormal_pair<T>(codes)`, which only some formats have, needs no arithmetic. It gives both
//   values plus `SUBNORMAL_EXCESS` at the bottom of T's range, and so multiplied by
//   2^-`SUBNORMAL_EXPONENT<T>`.
#pragma once

#include "gemm/scales.cuh"

// Multiplying by this constant copies a 16-bit pattern into both halves of a word.
constexpr u32 BOTH_HALVES = 0x00010001;

// Packed arithmetic on the two 16-bit floats in a word.
template <class T> struct Halves;
#define HALVES(T, MANTISSA, EXPONENT_BIAS)                                              \
  template <> struct Halves<T> {                                                        \
    static constexpr int MANTISSA_BITS = MANTISSA, BIAS = EXPONENT_BIAS;                \
    static constexpr u32 power_of_two(int exponent) {                                   \
      return (exponent + BIAS << MANTISSA_BITS) * BOTH_HALVES;                          \
    }                                                                                   \
    /* The lowest bit of MAGIC is worth 1, so its mantissa can hold a small integer. */ \
    static constexpr u32 MAGIC = (MANTISSA + BIAS << MANTISSA) * BOTH_HALVES;           \
                                                                                        \
    static DEV u32 of(float x, float y) { return bit_cast<u32>(pack<T>(x, y)); }        \
    static DEV u32 subtract(u32 x, u32 y) {                                             \
      asm("sub.rn." #T "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                            \
      return x;                                                                         \
    }                                                                                   \
    static DEV u32 multiply(u32 x, u32 y) {                                             \
      asm("mul.rn." #T "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                            \
      return x;                                                                         \
    }                                                                                   \
    static DEV u32 multiply_add(u32 x, u32 y, u32 z) {                                  \
      asm("fma.rn." #T "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));                \
      return x;                                                                         \
    }                                                                                   \
  }
HALVES(bf16, 7, 127);
HALVES(f16, 10, 15);

// Computes `bits & mask ^ flips` in one instruction, where the compiler would use two.
DEV u32 masked(u32 bits, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// The bits of `inside` where `mask` has ones, and elsewhere those of `outside`.
DEV u32 blended(u32 outside, u32 inside, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xD8;" : "+r"(outside) : "r"(inside), "r"(mask));
  return outside;
}

// Two of a word's eight 4-bit codes: the one at `index`, and the one at `index + 4`. They already
// lie in different halves of the word, so one shift positions both.
struct Apart {
  u32 word;
  int index;
};

// The defaults of a format whose codes have `Bits` bits.
template <int Bits> struct Element {
  static constexpr int BITS = Bits;
  template <class T> static constexpr bool FITS = true;
  template <class T> static constexpr int EXCESS = 0;
  template <class T> static constexpr int SUBNORMAL_EXPONENT = 0;
  static constexpr int SUBNORMAL_EXCESS = 0;

  // Moves one code to that `bit` of each half of a word. The other bits are left for the caller to
  // mask.
  static DEV u32 spread(u32 codes, int bit = 0) {
    if constexpr (Bits == 8) return __byte_perm(codes, 0, 0x4140) << bit;
    return (Bits == 4 ? codes * 0x1001 : codes | codes << (16 - Bits)) << bit;
  }
  static DEV u32 spread(Apart codes, int bit = 0) {
    const int up = bit - 4 * codes.index;
    return up < 0 ? codes.word >> -up : codes.word << up;
  }
  // How many bits higher than usual `subnormal_pair` leaves these codes.
  template <class Codes> static DEV int subnormal_shift(Codes) { return 0; }
};

// int4 if `Signed`, and otherwise uint4. `pair` writes the code into the mantissa of `MAGIC`.
template <bool Signed> struct Nibble : Element<4> {
  template <class T> static constexpr int EXCESS = (1 << Halves<T>::MANTISSA_BITS) + 8 * Signed;
  template <class T>
  static constexpr int SUBNORMAL_EXPONENT = Halves<T>::BIAS - 1 + Halves<T>::MANTISSA_BITS;
  static constexpr int SUBNORMAL_EXCESS = 8 * Signed;

  // Subnormals continue evenly into the lowest normal exponent, so an upper nibble needs no shift.
  using Element::subnormal_shift;
  static DEV int subnormal_shift(Apart codes) { return codes.index % 2 * 4; }

  template <class T, class Codes> static DEV u32 subnormal_pair(Codes codes) {
    const int bit = subnormal_shift(codes);
    return masked(spread(codes, bit), 0xF * BOTH_HALVES << bit,
                  SUBNORMAL_EXCESS * BOTH_HALVES << bit);
  }
  template <class T, class Codes> static DEV u32 pair(Codes codes) {
    return masked(spread(codes), 0xF * BOTH_HALVES, Halves<T>::MAGIC + 8 * Signed * BOTH_HALVES);
  }
};

// int8. bf16's mantissa has room for only seven bits, so the sign bit, which is worth -128, is
// converted separately and subtracted.
struct SignedByte : Element<8> {
  template <class T> static DEV u32 pair(u32 codes) {
    return Halves<T>::subtract(masked(spread(codes), 0x7F * BOTH_HALVES, Halves<T>::MAGIC),
                               masked(spread(codes), 0x80 * BOTH_HALVES, Halves<T>::MAGIC));
  }
};

// An fp4 or fp6 format. Its bits move to the same fields of the 16-bit type, which works for
// subnormals too, and a multiplication corrects the exponent bias.
template <int Bits, int MantissaBits, int Bias> struct SmallFloat : Element<Bits> {
  template <class T> static constexpr int SUBNORMAL_EXPONENT = Halves<T>::BIAS - Bias;

  template <class T, class Codes> static DEV u32 subnormal_pair(Codes codes) {
    constexpr int SHIFT = Halves<T>::MANTISSA_BITS - MantissaBits;
    constexpr u32 MAGNITUDES = ((1 << (Bits - 1)) - 1 << SHIFT) * BOTH_HALVES;
    constexpr u32 SIGNS = 0x8000 * BOTH_HALVES;
    using Self = Element<Bits>;
    if constexpr (same_type<Codes, Apart> && same_type<T, bf16>) {
      // The fields of a byte's two codes do not overlap, so both codes are arranged at once.
      const Apart upper{codes.word, codes.index | 1};
      const u32 both = blended(Self::spread(upper, SHIFT), Self::spread(upper, 16 - Bits),
                               SIGNS | SIGNS >> Bits);
      return both << (upper.index - codes.index) * Bits & (MAGNITUDES | SIGNS);
    } else {
      return masked(Self::spread(codes, SHIFT), MAGNITUDES, Self::spread(codes, 16 - Bits) & SIGNS);
    }
  }
  template <class T, class Codes> static DEV u32 pair(Codes codes) {
    return Halves<T>::multiply(subnormal_pair<T>(codes),
                               Halves<T>::power_of_two(SUBNORMAL_EXPONENT<T>));
  }
};

// e4m3 or e5m2, both of which convert directly to fp16 only.
template <class Type> struct Fp8 : Element<8> {
  template <class T> static constexpr bool FITS = same_type<T, f16>;

  template <class T> static DEV u32 pair(u32 codes) {
    if constexpr (same_type<Type, e5m2>) return __byte_perm(codes, 0, 0x1404);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(u16(codes)));
    return codes;
  }
};

// A 4-bit format such as NF4, whose codes index a table of 16 `Values`. Each lane holds one entry,
// and a shuffle looks it up. The warp holds the table twice, since a shuffle reads five index bits.
template <const float* Values> struct CodeTable : Element<4> {
  template <class T> static constexpr bool FITS = false;
  const float entry = Values[threadIdx.x % 16];
};

// Converts two codes to fp32. The whole warp must call it together, because a table shuffles.
template <class Format, class Codes> DEV Pair<float> floats_of(const Format&, Codes codes) {
  constexpr int EXCESS = Format::template EXCESS<f16>;
  const auto halves = bit_cast<Pair<f16>>(Format::template pair<f16>(codes));
  return {widen(halves.first) - EXCESS, widen(halves.second) - EXCESS};
}
template <const float* Values, class Codes>
DEV Pair<float> floats_of(const CodeTable<Values>& table, Codes codes) {
  const auto value = [&](u32 code) { return __shfl_sync(ALL_LANES, table.entry, code); };
  if constexpr (same_type<Codes, u32>) return {value(codes), value(codes >> 4)};
  else return {value(table.spread(codes)), value(table.spread(codes, -16))};
}

// Converts one code to fp32. It is safe in threads that have diverged.
template <class Format> DEV float value_of(Format element, u32 code) {
  return floats_of(element, code).first;
}
template <const float* Values> DEV float value_of(CodeTable<Values>, u32 code) {
  return Values[code];
}

// Computes `(code - zero) * scale`, rounded to `T` once. `Scale` and `Zero` are the stored types,
// or `Absent`. Where packed 16-bit arithmetic can do that, it takes half the instructions of fp32.
template <class Format, class T, class Scale, class Zero> struct Dequantizer {
  using Value = T;
  using Math = Halves<T>;
  static constexpr int BITS = Format::BITS, EXCESS = Format::template EXCESS<T>;
  static constexpr bool SCALED = !same_type<Scale, Absent>,
                        HAS_ZERO_POINT = !same_type<Zero, Absent>;
  // Whether T holds every scale exactly.
  static constexpr bool SCALE_FITS = !SCALED || same_type<Scale, T> || same_type<Scale, e4m3> ||
                                     (same_type<Scale, e8m0> && same_type<T, bf16>);
  // Whether packed arithmetic is used. bf16 has the range of fp32, so the sum of two bf16 terms
  // holds any other scale well enough.
  static constexpr bool IN_HALVES =
      Format::template FITS<T> && sizeof(Zero) == 1 && (SCALE_FITS || same_type<T, bf16>);
  // The rate of bf16 arithmetic limits dequantization. One instruction does all of it if the scale
  // absorbs the exponent of `subnormal_pair`. To keep that factor finite, the values are "shrunk":
  // multiplied by 2^-SHRINK_EXPONENT. `grow` scales the sums back afterwards, and nothing above
  // 2^-126 is lost.
  static constexpr int SUBNORMAL_EXPONENT = Format::template SUBNORMAL_EXPONENT<T>,
                       SHRINK_EXPONENT = 14;
  static constexpr bool SHRINKS =
      same_type<T, bf16> && SUBNORMAL_EXPONENT && SCALED && IN_HALVES && SCALE_FITS;
  // Shrinking is exact for scales in the 64 binades below 2^END_EXPONENT, which include every e4m3
  // scale. A main loop that meets any other scale grows its sums, and goes on without shrinking.
  static constexpr int END_EXPONENT = 128 - SUBNORMAL_EXPONENT + SHRINK_EXPONENT;
  static constexpr bool CHECKS_SCALES = SHRINKS && !same_type<Scale, e4m3>;

  const Format element{};

  // Undoes the shrinking in the accumulator. It does nothing unless `SHRINKS`.
  template <class Sums> static DEV void grow(Sums& sums) {
#pragma unroll
    for (int i = 0; i < SHRINKS * Sums::MMA_TILES * Sums::MMA_TILE_VALUES; ++i)
      sums.values[i / Sums::MMA_TILE_VALUES][i % Sums::MMA_TILE_VALUES] *=
          float(1 << SHRINK_EXPONENT);
  }

  // Whether shrinking is exact for all the scales that this lane of a `ScaleStream` holds. Counted
  // from the lowest of the 64 binades, a good exponent has neither of its upper two bits set. Only
  // a bad exponent borrows from its neighbour, so one subtraction serves all the scales in a word.
  template <class Stream> static DEV bool can_shrink(const Stream& stream) {
    constexpr int USED_BITS = 8 * sizeof(Scale) * Stream::VECTOR_WIDTH;
    constexpr u32 ONES = same_type<Scale, bf16> ? BOTH_HALVES << 7 : 0x01010101;
    u32 offsets = 0;
#pragma unroll
    for (const auto& row : stream.current.words)
#pragma unroll
      for (const u32 word : row) offsets |= word - (127 + END_EXPONENT - 64) * ONES;
    return !(offsets & 0xC0 * ONES & ~0u >> (32 - USED_BITS));
  }

  // `scale * weight * 2^exponent`, as bf16 in both halves of a word.
  static DEV u32 times_power_of_two(Scale scale, int exponent, float weight = 1) {
    if constexpr (same_type<Scale, e8m0> && !Format::SUBNORMAL_EXCESS) {
      return (scale.bits + exponent) * (BOTH_HALVES << 7);
    } else {
      const float product = value_or(scale, 1) * (weight * __uint_as_float(127 + exponent << 23));
      return Math::of(product, product);
    }
  }

  // Dequantizes two codes that share a scale and a zero point. `Shrunk` selects the shrunk form.
  template <bool Shrunk, class Codes>
  DEV u32 pair(Codes codes, Scale stored_scale, Zero stored_zero) const {
    const float scale = value_or(stored_scale, 1), zero = value_or(stored_zero, 0);
    if constexpr (Shrunk) {
      const u32 values = Format::template subnormal_pair<T>(codes);
      const int exponent = SUBNORMAL_EXPONENT - SHRINK_EXPONENT - Format::subnormal_shift(codes);
      if constexpr (HAS_ZERO_POINT) {
        const float excess = (zero + Format::SUBNORMAL_EXCESS) * (-1.0f / (1 << SHRINK_EXPONENT));
        return Math::multiply(
            Math::multiply_add(values, Math::power_of_two(exponent), Math::of(excess, excess)),
            Math::of(scale, scale));
      }
      const u32 factor = times_power_of_two(stored_scale, exponent);
      if constexpr (!Format::SUBNORMAL_EXCESS) return Math::multiply(values, factor);
      const u32 excess =
          times_power_of_two(stored_scale, -SHRINK_EXPONENT, -Format::SUBNORMAL_EXCESS);
      return Math::multiply_add(values, factor, excess);
    } else if constexpr (IN_HALVES) {
      u32 values = Format::template pair<T>(codes);
      if constexpr (HAS_ZERO_POINT || EXCESS)
        values = Math::subtract(values, Math::of(zero + EXCESS, zero + EXCESS));
      const u32 scale_high = Math::of(scale, scale);
      if constexpr (SCALE_FITS) return SCALED ? Math::multiply(values, scale_high) : values;
      const float scale_low = scale - widen(bit_cast<Pair<T>>(scale_high).first);
      return Math::multiply_add(values, scale_high,
                                Math::multiply(values, Math::of(scale_low, scale_low)));
    } else {
      const Pair<float> values = floats_of(element, codes);
      return Math::of((values.first - zero) * scale, (values.second - zero) * scale);
    }
  }
};
