// The elementary functions of floats, with the same bytes at every width and on every CPU.
//
// Each states its error in units in the last place (ulp) of the exact result; docs/guarantees.md
// has the method. The coefficients are minimax fits of relative error on the reduced range. A NaN
// gives some NaN, so a kernel stores through `canonical`.
#ifndef QNN_FLOAT_MATH_H
#define QNN_FLOAT_MATH_H

#include "../isa/floats.h"

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
// ln 2 in two parts. The first has 15 bits, so its product with an exponent is exact.
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f
// Adding this rounds to a whole number, and leaves that in the low bits.
#define ROUNDER 0x1.8p23f

typedef uint32_t lane_bits __attribute__((vector_size(VECTOR_BYTES)));

QNN_INLINE floats horner(floats x, const float *coefficients, const int count) {
  floats sum = splat(coefficients[0]);
  QNN_UNROLL for (int i = 1; i < count; i++)
    sum = fused(sum, x, splat(coefficients[i]));
  return sum;
}

// The coefficients go from the highest power to the constant.
#define POLYNOMIAL(x, ...) \
  horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// `size`, which is not negative, with the sign of `x`.
QNN_INLINE floats with_sign_of(floats size, floats x) {
  return (floats)((ints)size | ((ints)x & INT32_MIN));
}

// e^x = 2 * half_power * (1 + rest), where half_power is a power of two, or 0 from 2^-127 down.
typedef struct {
  floats half_power, rest;
} exp_parts;

// For x from -87.5 to 89.
QNN_INLINE exp_parts split_exp(floats x) {
  const floats biased = fused(x, splat(0x1.715476p0f), splat(ROUNDER + 126));
  const floats n = biased - (ROUNDER + 126);
  const floats r = fused(n, splat(-LN2_LOW), fused(n, splat(-LN2_HIGH), x));  // within ln 2 / 2
  const floats curve =
      POLYNOMIAL(r, 0.0013870646f, 0.008366259f, 0.041667435f, 0.16666546f, 0.49999997f);
  return (exp_parts){(floats)((lane_bits)biased << 23), fused(curve, r * r, r)};
}

QNN_INLINE floats join_exp(exp_parts e) { return fused(e.rest, splat(2), splat(2)) * e.half_power; }

// Within 1.1 ulp. Below -86.99 it is exactly 0, so it is never subnormal, which some CPUs are slow
// at.
QNN_INLINE floats exp_of(floats x) {
  return join_exp(split_exp(clamped(x, splat(-87.5f), splat(89))));
}

// The same bytes as `exp_of` for x up to 89, as in a softmax.
QNN_INLINE floats exp_of_bounded(floats x) {
  return join_exp(split_exp(greater(splat(-87.5f), x)));
}

// e^x - 1: within 1.6 ulp.
QNN_INLINE floats expm1_of(floats x) {
  const exp_parts e = split_exp(clamped(x, splat(-87.5f), splat(89)));
  const floats half = fused(e.rest, e.half_power, e.half_power - 0.5f);
  return choose(is_less(magnitude(x), splat(0x1p-25f)), x, half + half);
}

// ln x = whole + fraction + rest, where the first two are exact and the last is small.
typedef struct {
  floats whole, fraction, rest;
} log_parts;

// For finite x above 0.
QNN_INLINE log_parts split_log(floats x) {
  const int32_t root_of_half = 0x3f3504f3;
  const lane_mask subnormal = is_less(x, splat(0x1p-126f));
  const ints above = (ints)((lane_bits)choose(subnormal, x * 0x1p23f, x) - root_of_half);
  const floats n = to_floats(above >> 23) - choose(subnormal, splat(23), splat(0));
  const floats f = (floats)((above & 0x7fffff) + root_of_half) - 1;  // from -0.293 to 0.415
  const floats curve = POLYNOMIAL(f, -0.07636439f, 0.12762217f, -0.1315961f, 0.1420158f,
                                  -0.16623409f, 0.20001242f, -0.2500082f, 0.3333333f, -0.5f);
  return (log_parts){n * LN2_HIGH, f, fused(curve * f, f, n * LN2_LOW)};
}

// Within 1 ulp.
QNN_INLINE floats log_of(floats x) {
  const log_parts l = split_log(x);
  const floats finite = choose(is_less(x, splat(INFINITE)), l.whole + (l.fraction + l.rest), x);
  const floats at_edge = choose(is_equal(x, splat(0)), splat(-INFINITE), splat(NOT_A_NUMBER));
  return choose(is_at_most(x, splat(0)), at_edge, finite);
}

// ln(1 + x): within 1.6 ulp. The second term puts back what rounding 1 + x has lost.
QNN_INLINE floats log1p_of(floats x) {
  const floats sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_of(sum) + choose(is_nan(lost), splat(0), lost);
}

// Within 3 ulp.
QNN_INLINE floats tanh_of(floats x) {
  const floats size = lesser(splat(10), magnitude(x));
  const exp_parts e = split_exp(size + size);
  const floats half = fused(e.rest, e.half_power, e.half_power - 0.5f);
  return with_sign_of(choose(is_less(size, splat(0x1p-13f)), size, half / (half + 1)), x);
}

// Within 7 ulp, and exactly 1 in size from 4 on.
QNN_INLINE floats erf_of(floats x) {
  x = clamped(x, splat(-4), splat(4));
  const floats square = x * x;
  const floats above = POLYNOMIAL(square, 2.050089e-06f, 0.00028488325f, 0.0037656282f, 0.05274876f,
                                  0.1904067f, 1.1283791f);
  const floats below =
      POLYNOMIAL(square, 3.809176e-05f, 0.0011625387f, 0.014969239f, 0.11410921f, 0.50207627f, 1);
  return clamped(x * above / below, splat(-1), splat(1));
}

// Within 3 ulp. Below -88.72 it is exactly 0.
QNN_INLINE floats sigmoid_of(floats x) { return 1 / (1 + exp_of(-x)); }

// x * sigmoid(x): within 4 ulp above -88.72.
QNN_INLINE floats silu_of(floats x) { return x / (1 + exp_of(-x)); }

// Both forms are within 3e-7 * |x| of their formulas.
QNN_INLINE floats gelu_of(floats x) {
  return x * fused(erf_of(x * 0.70710678f), splat(0.5f), splat(0.5f));
}

// (1 + tanh u) / 2 is sigmoid(2u).
QNN_INLINE floats gelu_tanh_of(floats x) {
  return x / (1 + exp_of(x * POLYNOMIAL(x * x, -0.071354816f, -1.5957691f)));
}

// ln(1 + e^x): within 2.5 ulp above -86.99.
QNN_INLINE floats softplus_of(floats x) {
  return greater(splat(0), x) + log1p_of(exp_of_bounded(-magnitude(x)));
}

// x * tanh(softplus(x)), as a ratio of powers of e^x: within 5 ulp above -86.99.
QNN_INLINE floats mish_of(floats x) {
  const floats e = exp_of_bounded(lesser(splat(20), x)), grown = e * (e + 2);
  return x * (grown / (grown + 2));
}

// x^y with the special cases of C's pow: within 3 + |y| ulp, and 0 where `exp_of` would be.
QNN_INLINE floats pow_of(floats x, floats y) {
  const floats size = magnitude(x), one = splat(1), zero = splat(0);
  // An error in y ln x becomes a relative error of the result, so both carry a second float.
  const log_parts l = split_log(size);
  const floats rough = l.whole + l.fraction, rest = (l.whole - rough) + l.fraction + l.rest;
  const floats high = rough + rest, low = (rough - high) + rest;
  const lane_mask regular = is_less(zero, size) & is_less(size, splat(INFINITE));
  const floats product = y * choose(regular, high, (size - 1) * INFINITE);
  const floats lost = fused(y, low, fused(y, high, -product));
  exp_parts e = split_exp(clamped(product, splat(-87.5f), splat(89)));
  e.rest = fused(choose(is_less(magnitude(product), splat(89)), lost, zero), 1 + e.rest, e.rest);
  floats result = choose(is_equal(size, one) & ~is_nan(y), one, join_exp(e));
  const lane_mask whole = is_equal(round_even(y), y), even = is_equal(round_even(y / 2) * 2, y);
  result = choose(whole & ~even, with_sign_of(result, x), result);
  result = choose(regular & is_less(x, zero) & ~whole, splat(NOT_A_NUMBER), result);
  return choose(is_equal(y, zero) | is_equal(x, one), one, result);
}

// The angle within pi / 2 of 0 that has the sine of |x| + quarters * pi / 2, for finite |x| > 2^16.
// Of x / (2 pi) only the fraction counts, and a window of 96 bits of 1 / (2 pi) gives 64 of those.
static __attribute__((noinline, unused)) float reduce_large_angle(int32_t bits, int quarters) {
  static const uint32_t inverse[] = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                     0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
  const int skipped = (bits >> 23) - 150 + 32;
  const uint64_t digits = (bits & 0x7fffff) | 0x800000;
  uint64_t window[3];
  for (int i = 0; i < 3; i++) {
    const uint32_t *word = inverse + skipped / 32 + i;
    window[i] = (uint32_t)(((uint64_t)word[0] << 32 | word[1]) >> (32 - skipped % 32));
  }
  uint64_t turn = (digits * window[0] << 32) + digits * window[1] + (digits * window[2] >> 32);
  turn += (uint64_t)quarters << 62;
  if ((turn + (1ull << 62)) >> 63) turn = (1ull << 63) - turn;
  return (double)(int64_t)turn * 0x1.921fb54442d18p-62;
}

// sin(|x| + quarters * pi / 2), for 0 or 1 quarters.
QNN_INLINE floats shifted_sine(floats x, const int quarters) {
  x = magnitude(x);
  const floats half_turns = fused(x, splat(0x1.45f306p-2f), splat(0.5f * quarters)) + ROUNDER;
  const floats n = fused(half_turns - ROUNDER, splat(2), splat(-quarters));
  floats r = fused(n, splat(-0x1.921fb6p0f), x);  // pi / 2 in three parts
  r = fused(n, splat(0x1.ee59dap-50f), fused(n, splat(0x1.777a5cp-25f), r));
  r = (floats)((lane_bits)r ^ (lane_bits)half_turns << 31);
  const lane_mask large = is_less(splat(0x1p16f), x) & is_less(x, splat(INFINITE));
  if (any_lane(large)) {
    floats reduced = r;
    EACH_LANE {
      if (x[lane] > 0x1p16f) reduced[lane] = reduce_large_angle(((ints)x)[lane], quarters);
    }
    r = choose(large, reduced, r);
  }
  const floats square = r * r;  // r is within 1.62
  const floats curve =
      POLYNOMIAL(square, 2.5976926e-06f, -0.00019806193f, 0.008333025f, -0.16666658f);
  return clamped(fused(curve * square, r, r), splat(-1), splat(1));
}

// Within 2.5 ulp.
QNN_INLINE floats sin_of(floats x) {
  return (floats)((ints)shifted_sine(x, 0) ^ ((ints)x & INT32_MIN));
}

// Within 2.5 ulp.
QNN_INLINE floats cos_of(floats x) { return shifted_sine(x, 1); }

// Within 2 ulp. Beyond 1 it is pi / 2 - atan(1 / x).
QNN_INLINE floats atan_of(floats x) {
  const floats size = magnitude(x);
  const lane_mask steep = is_less(splat(1), size);
  const floats t = choose(steep, 1 / size, size), square = t * t;
  const floats curve = POLYNOMIAL(square, 0.0029206842f, -0.0163679f, 0.043211818f, -0.07552211f,
                                  0.10666003f, -0.14211056f, 0.19993773f, -0.33333153f);
  const floats angle = fused(curve * square, t, t);
  return with_sign_of(choose(steep, 0x1.921fb6p0f - (angle + 0x1.777a5cp-25f), angle), x);
}

#endif
