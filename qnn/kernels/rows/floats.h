// Element-wise kernels on floats. Each is one expression, rounded as it is written.
#include "float_math.h"

#define ROW_KERNEL(name)                                                                       \
  static void name##_row(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count, \
                         const void *parameters)

#define STORE_EACH(result)                            \
  FOR_EACH_VECTOR(count, FLOAT_LANES, {               \
    const floats x = load_some(a + 4 * i, n);         \
    store_some(output + 4 * i, canonical(result), n); \
  })

#define OF_ONE(name, result) \
  ROW_KERNEL(name) { STORE_EACH(result) }

// The expression may use the two numbers `p` and `q`.
#define WITH_NUMBERS(name, result)                                                      \
  ROW_KERNEL(name) {                                                                    \
    const floats p = load_splat(parameters);                                            \
    __attribute__((unused)) const floats q = load_splat((const float *)parameters + 1); \
    STORE_EACH(result)                                                                  \
  }

#define OF_TWO(name, result)                            \
  ROW_KERNEL(name##_float32) {                          \
    FOR_EACH_VECTOR(count, FLOAT_LANES, {               \
      const floats x = load_some(a + 4 * i, n);         \
      const floats y = load_some(b + 4 * i, n);         \
      store_some(output + 4 * i, canonical(result), n); \
    })                                                  \
  }

#define COMPARISON(name)                                                                   \
  ROW_KERNEL(name##_float32) {                                                             \
    FOR_EACH_VECTOR(count, FLOAT_LANES, {                                                  \
      const lane_mask holds = is_##name(load_some(a + 4 * i, n), load_some(b + 4 * i, n)); \
      store_bytes(output + i, (ints)choose(holds, (floats)splat_int(1), splat(0)), n);     \
    })                                                                                     \
  }

QNN_INLINE floats if_negative(floats x, floats then, floats otherwise) {
  return choose(is_less(x, splat(0)), then, otherwise);
}

QNN_INLINE floats ramp(floats x, floats slope, floats middle) {
  return clamped(fused(x, slope, middle), splat(0), splat(1));
}

QNN_INLINE floats round_down(floats x) {
  const floats nearest = round_even(x);
  return choose(is_less(x, nearest), nearest - 1, nearest);
}

OF_TWO(add, x + y)
OF_TWO(subtract, x - y)
OF_TWO(multiply, (x * y))
OF_TWO(divide, x / y)
OF_TWO(minimum, minimum(x, y))
OF_TWO(maximum, maximum(x, y))
OF_TWO(power, pow_of(x, y))
OF_TWO(prelu, if_negative(x, (x * y), x))

COMPARISON(equal)
COMPARISON(less)
COMPARISON(at_most)

WITH_NUMBERS(add_number, x + p)
WITH_NUMBERS(subtract_from_number, p - x)
WITH_NUMBERS(multiply_by_number, (x * p))
WITH_NUMBERS(divide_by_number, x / p)
WITH_NUMBERS(divide_number, p / x)
WITH_NUMBERS(clip, clamped(x, p, q))
WITH_NUMBERS(leaky_relu, if_negative(x, (x * p), x))
WITH_NUMBERS(hard_sigmoid, ramp(x, p, q))
WITH_NUMBERS(elu, if_negative(x, expm1_of(x) * p, x))

OF_ONE(hard_swish, ramp(x, splat(1.f / 6), splat(0.5f)) * x)
OF_ONE(magnitude, magnitude(x))
OF_ONE(sign, if_negative(x, splat(-1), if_negative(-x, splat(1), magnitude(x))))
OF_ONE(round, round_even(x))
OF_ONE(floor, round_down(x))
OF_ONE(ceil, -round_down(-x))
OF_ONE(sqrt, square_root(x))
OF_ONE(exp, exp_of(x))
OF_ONE(expm1, expm1_of(x))
OF_ONE(log, log_of(x))
OF_ONE(log1p, log1p_of(x))
OF_ONE(sin, sin_of(x))
OF_ONE(cos, cos_of(x))
OF_ONE(atan, atan_of(x))
OF_ONE(tanh, tanh_of(x))
OF_ONE(erf, erf_of(x))
OF_ONE(sigmoid, sigmoid_of(x))
OF_ONE(silu, silu_of(x))
OF_ONE(gelu, gelu_of(x))
OF_ONE(gelu_tanh, gelu_tanh_of(x))
OF_ONE(softplus, softplus_of(x))
OF_ONE(mish, mish_of(x))
OF_ONE(int32_to_float32, to_floats((ints)x))

// It moves any four bytes, so it leaves a NaN as it is.
ROW_KERNEL(where_4) {
  FOR_EACH_VECTOR(count, FLOAT_LANES, {
    const lane_mask holds = is_less_int(splat_int(0), load_bytes(a + i, n));
    const floats otherwise = load_some((const uint8_t *)parameters + 4 * i, n);
    store_some(output + 4 * i, choose(holds, load_some(b + 4 * i, n), otherwise), n);
  })
}
