// The device functions that the op table (`ir/op_table.py`) calls from generated epilogues. Each
// function gives the result that PyTorch gives, for floats and for integers.
#pragma once

#include "common/numbers.cuh"

// Unlike fmaxf and fminf, `maximum` and `minimum` propagate NaN.
template <class T> DEV T maximum(T x, T y) { return x > y ? x : y; }
template <class T> DEV T minimum(T x, T y) { return x < y ? x : y; }
DEV float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEV float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <class T> DEV T absolute(T x) { return x < 0 ? -x : x; }
DEV float absolute(float x) { return fabsf(x); }

template <class T> DEV bool sign_bit(T x) { return x < 0; }
DEV bool sign_bit(float x) { return __float_as_int(x) < 0; }

template <class T> DEV T invert(T x) { return ~x; }
DEV bool invert(bool x) { return !x; }

// A shift by a negative count, or by at least the width of the type, shifts every bit out.
template <class T> DEV T shift_left(T x, T bits) {
  return u64(bits) < 8 * sizeof(T) ? T(u64(x) << bits) : T(0);
}
template <class T> DEV T shift_right(T x, T bits) {
  return u64(bits) < 8 * sizeof(T) ? T(x >> bits) : T(x < 0 ? -1 : 0);
}

template <class T> DEV T trunc_divide(T x, T y) { return x / y; }
DEV float trunc_divide(float x, float y) { return truncf(x / y); }

template <class T> DEV T trunc_remainder(T x, T y) { return x % y; }
DEV float trunc_remainder(float x, float y) { return fmodf(x, y); }

// Whether a truncating division by `y` that left this remainder rounded up instead of down.
template <class T> DEV bool signs_differ(T remainder, T y) {
  return remainder != 0 && (remainder < 0) != (y < 0);
}

template <class T> DEV T floor_remainder(T x, T y) {
  const T remainder = trunc_remainder(x, y);
  return signs_differ(remainder, y) ? remainder + y : remainder;
}

template <class T> DEV T floor_divide(T x, T y) { return x / y - signs_differ(T(x % y), y); }
DEV float floor_divide(float x, float y) {
  if (y == 0) return x / y;
  // floorf(x / y) is one too high where the quotient rounds up to a whole number.
  const float remainder = fmodf(x, y);
  const float quotient = rintf((x - remainder) / y - signs_differ(remainder, y));
  // A zero result takes the sign of the true quotient.
  return quotient == 0 ? x * 0.0f * copysignf(1.0f, y) : quotient;
}

// Integer exponentiation by squaring, which wraps around on overflow.
template <class T> DEV T power(T base, T exponent) {
  if (exponent < 0) return absolute(base) != 1 ? 0 : exponent & 1 ? base : 1;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return T(result);
}
DEV float power(float base, float exponent) { return powf(base, exponent); }

DEV float log_add_exp(float x, float y) {
  return x == y ? x + 0.693147181f : maximum(x, y) + log1pf(expf(-fabsf(x - y)));
}

// PyTorch computes exp(x) / sqrt(x) times a series, which is NaN where CUDA's function is infinite.
DEV float bessel_i0(float x) { return isinf(x) ? x - x : cyl_bessel_i0f(x); }

// `float_order` maps a float to an integer that sorts in the same order, with NaN on top and both
// zeros equal. `ordered_float` is its inverse.
DEV i32 flip_negative(i32 bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }
DEV i32 float_order(float x) {
  return x != x ? 0x7FFFFFFF : flip_negative(__float_as_int(x + 0.0f));
}
DEV float ordered_float(i32 order) { return __int_as_float(flip_negative(order)); }

// Packs a value's order and its position into one sort key, for argmax and top-k. Of two equal
// values, the one at the lower position has the greater key.
DEV i64 make_key(i32 order, i32 position) { return u64(order) << 32 | ~u32(position); }

// A uniform random number in [0, 1) from Philox2x32-10 (Salmon et al., 2011). The result is a
// multiple of 2^-24.
DEV float philox(u64 counter, u32 key) {
  u32 low = counter, high = counter >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, key += 0x9E3779B9) {
    const u64 product = u64(low) * 0xD256D193;
    low = u32(product >> 32) ^ high ^ key;
    high = product;
  }
  return (low >> 8) * 0x1p-24f;
}

constexpr float LOG2_E = 1.44269504f;

// Takes the reciprocal by an approximation and one Newton step. A true division would branch for
// every element, which keeps the elements' instructions from overlapping.
DEV float sigmoid(float x) {
  const float sum = 1.0f + expf(-x);
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(sum));
  return estimate == 0 ? 0 : fmaf(fmaf(-sum, estimate, 1.0f), estimate, estimate);
}
DEV float silu(float x) { return x * sigmoid(x); }
DEV float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.707106781f)); }
DEV float gelu_tanh_argument(float x) { return x * fmaf(x * x, 0.0356774081f, 0.797884561f); }
DEV float gelu_tanh(float x) { return 0.5f * x * (1.0f + tanhf(gelu_tanh_argument(x))); }

// The `_slope` functions are the activations' derivatives. Both SiLU and the tanh form of GELU are
// x (1 + t) / 2, where t = tanh(u(x)), so `gated_slope` differentiates both from t and x u'(x) / 2.
DEV float gated_slope(float t, float half_x_du) {
  return fmaf(fmaf(-t, t, 1.0f), half_x_du, fmaf(t, 0.5f, 0.5f));
}
DEV float gelu_half_x_du(float x) { return x * fmaf(x * x, 0.0535161122f, 0.398942280f); }
DEV float gelu_tanh_slope(float x) {
  return gated_slope(tanhf(gelu_tanh_argument(x)), gelu_half_x_du(x));
}
DEV float silu_slope(float x) { return sigmoid(x) * fmaf(x, 1.0f - sigmoid(x), 1.0f); }
DEV float gelu_slope(float x) {
  return fmaf(x * 0.398942280f, expf(-0.5f * x * x), 0.5f * (1.0f + erff(x * 0.707106781f)));
}

// Approximations built on the special function unit (SFU). The docs give each one's error bound.
namespace fast {

DEV float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
// Reduces an angle to [-pi, pi], because the SFU is accurate only near zero. The two constants are
// the high and low parts of 2 pi.
DEV float reduce_angle(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}
DEV float sin(float x) { return __sinf(reduce_angle(x)); }
DEV float cos(float x) { return __cosf(reduce_angle(x)); }
DEV float exp(float x) { return exp2(x * LOG2_E); }

// Computing the sigmoid from tanh would be faster, but would lose the small probabilities.
DEV float sigmoid(float x) {
  float result = 1.0f + exp(-x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}
DEV float silu(float x) {
  const float half = 0.5f * x;
  return fmaf(half, tanh(half), half);
}
DEV float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return fmaf(half, tanh(gelu_tanh_argument(x)), half);
}
DEV float normal_cdf(float x) {
  // A minimax fit to log2 of the distribution's tail, weighted by its effect on GELU.
  const float t = fabsf(x);
  float log2_tail = -0.000395737233f;
  log2_tail = fmaf(log2_tail, t, 0.00667093768f);
  log2_tail = fmaf(log2_tail, t, -0.0511449336f);
  log2_tail = fmaf(log2_tail, t, -0.460319742f);
  log2_tail = fmaf(log2_tail, t, -1.15084213f);
  const float tail = exp2(fmaf(log2_tail, t, -1.0f));
  return x < 0 ? tail : 1.0f - tail;
}
DEV float gelu(float x) { return x * normal_cdf(x); }

DEV float silu_slope(float x) { return gated_slope(tanh(0.5f * x), 0.25f * x); }
DEV float gelu_tanh_slope(float x) {
  return gated_slope(tanh(gelu_tanh_argument(x)), gelu_half_x_du(x));
}
DEV float gelu_slope(float x) {
  return fmaf(x, exp2(fmaf(x * x, -0.721347520f, -1.32574806f)), normal_cdf(x));
}

}  // namespace fast
