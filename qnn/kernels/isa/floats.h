// Vectors of floats, as wide as the compiler's flags allow. A kernel written over them gives the
// same bytes at every width if it keeps to three rules:
//
// - It multiplies and adds in one rounding only through `fused`. The operators + - * / and
//   `square_root` round as IEEE 754 says on every CPU, and the compiler may not contract them.
// - Its lanes are different outputs, or else the 16 logical lanes of a `float_group`.
// - It stores what it has computed through `canonical`. CPUs agree on whether a result is NaN, but
//   not on that NaN's sign and payload.
//
// `floats` and `ints` take C's operators, also with a scalar on one side, and a cast between them
// keeps the bits. A `lane_mask` takes & | ^ ~. Pointers need no alignment.
#ifndef QNN_FLOATS_H
#define QNN_FLOATS_H

#include "kernels.h"

// setup.py compiles each float source once for each width. FLOAT_ENTRY names the function by which
// the source puts its kernels in a table; dispatch.c calls it.
#define FLOAT_ENTRY(family) QNN_FLOAT_ENTRY(family, FLOAT_WIDTH)

#if defined(FLOATS_avx512)
#define FLOAT_WIDTH avx512
#define FLOAT_LANES 16
#define FLOAT_REGISTERS 32
#define X86(operation) _mm512_##operation
#elif defined(FLOATS_avx2)
#define FLOAT_WIDTH avx2
#define FLOAT_LANES 8
#define FLOAT_REGISTERS 16
#define X86(operation) _mm256_##operation
#elif defined(FLOATS_neon)
#define FLOAT_WIDTH neon
#define FLOAT_LANES 4
#define FLOAT_REGISTERS 32
#include <arm_neon.h>
#else
#define FLOAT_WIDTH portable
#define FLOAT_LANES 4
#define FLOAT_REGISTERS 16
#endif

#ifdef X86
#include <immintrin.h>
#endif

#define VECTOR_BYTES (4 * FLOAT_LANES)
#include "loops.h"

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));

#define EACH_LANE for (int lane = 0; lane < FLOAT_LANES; lane++)

// Subtracting +0 keeps every value, -0 too, and compilers drop it.
QNN_INLINE floats splat(float x) { return x - (floats){0}; }
QNN_INLINE ints splat_int(int32_t x) { return x + (ints){0}; }

QNN_INLINE floats load_floats(const void *p) {
  floats v;
  memcpy(&v, p, sizeof v);
  return v;
}

QNN_INLINE floats load_splat(const void *p) {
  float x;
  memcpy(&x, p, sizeof x);
  return splat(x);
}

QNN_INLINE void store_floats(void *p, floats v) { memcpy(p, &v, sizeof v); }

QNN_INLINE ints lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (ints)load_floats(numbers);
}

// Comparisons are false where either side is NaN. `first_lanes` takes 0 to FLOAT_LANES.
#if FLOAT_LANES == 16
typedef __mmask16 lane_mask;
QNN_INLINE lane_mask is_less(floats a, floats b) { return X86(cmp_ps_mask)(a, b, _CMP_LT_OQ); }
QNN_INLINE lane_mask is_at_most(floats a, floats b) { return X86(cmp_ps_mask)(a, b, _CMP_LE_OQ); }
QNN_INLINE lane_mask is_equal(floats a, floats b) { return X86(cmp_ps_mask)(a, b, _CMP_EQ_OQ); }
QNN_INLINE lane_mask is_either_nan(floats a, floats b) {
  return X86(cmp_ps_mask)(a, b, _CMP_UNORD_Q);
}
QNN_INLINE lane_mask is_less_int(ints a, ints b) {
  return X86(cmplt_epi32_mask)((__m512i)a, (__m512i)b);
}
QNN_INLINE lane_mask first_lanes(ptrdiff_t count) { return (1u << count) - 1; }
QNN_INLINE bool any_lane(lane_mask mask) { return mask != 0; }
QNN_INLINE floats choose(lane_mask mask, floats if_set, floats if_clear) {
  return X86(mask_blend_ps)(mask, if_clear, if_set);
}
#else
typedef ints lane_mask;
QNN_INLINE lane_mask is_less(floats a, floats b) { return a < b; }
QNN_INLINE lane_mask is_at_most(floats a, floats b) { return a <= b; }
QNN_INLINE lane_mask is_equal(floats a, floats b) { return a == b; }
QNN_INLINE lane_mask is_less_int(ints a, ints b) { return a < b; }
QNN_INLINE lane_mask first_lanes(ptrdiff_t count) { return lane_numbers() < (int32_t)count; }
#ifdef X86
QNN_INLINE lane_mask is_either_nan(floats a, floats b) {
  return (ints)X86(cmp_ps)(a, b, _CMP_UNORD_Q);
}
QNN_INLINE bool any_lane(lane_mask mask) { return X86(movemask_ps)((floats)mask); }
QNN_INLINE floats choose(lane_mask mask, floats if_set, floats if_clear) {
  return X86(blendv_ps)(if_clear, if_set, (floats)mask);
}
#else
QNN_INLINE lane_mask is_either_nan(floats a, floats b) { return (a != a) | (b != b); }
QNN_INLINE bool any_lane(lane_mask mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
QNN_INLINE floats choose(lane_mask mask, floats if_set, floats if_clear) {
  return (floats)((mask & (ints)if_set) | (~mask & (ints)if_clear));
}
#endif
#endif

QNN_INLINE lane_mask is_nan(floats x) { return is_either_nan(x, x); }

// Add to a mask the lanes where either is NaN.
QNN_INLINE lane_mask with_nans(lane_mask mask, floats a, floats b) {
#if FLOAT_LANES == 16
  return X86(kor)(mask, is_either_nan(a, b));  // for `|`, GCC moves both to general registers
#else
  return mask | is_either_nan(a, b);
#endif
}

// `fused` is a * b + c. `lesser` and `greater` give `b` where the two are equal or either is NaN.
// `round_even` rounds to a whole number, with ties to even.
#if defined(X86)
QNN_INLINE floats fused(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
QNN_INLINE floats square_root(floats x) { return X86(sqrt_ps)(x); }
QNN_INLINE floats lesser(floats a, floats b) { return X86(min_ps)(a, b); }
QNN_INLINE floats greater(floats a, floats b) { return X86(max_ps)(a, b); }
#if FLOAT_LANES == 16
QNN_INLINE floats round_even(floats x) { return X86(roundscale_ps)(x, _MM_FROUND_NO_EXC); }
#else
QNN_INLINE floats round_even(floats x) { return X86(round_ps)(x, _MM_FROUND_NO_EXC); }
#endif
#else
QNN_INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }
QNN_INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
#if defined(FLOATS_neon)
QNN_INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
QNN_INLINE floats square_root(floats x) { return vsqrtq_f32(x); }
QNN_INLINE floats round_even(floats x) { return vrndnq_f32(x); }
#else
#ifdef __FP_FAST_FMAF
QNN_INLINE
#else  // each lane is a call anyway, and inlined they would be most of the library
static __attribute__((noinline, unused))
#endif
floats fused(floats a, floats b, floats c) {
  EACH_LANE c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}
QNN_INLINE floats square_root(floats x) {
  EACH_LANE x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
QNN_INLINE floats round_even(floats x) {
  EACH_LANE x[lane] = __builtin_rintf(x[lane]);
  return x;
}
#endif
#endif

// Load or store the first `count` lanes, from 0 to all. The others load as +0.
QNN_INLINE floats load_some(const void *p, ptrdiff_t count) {
  if (__builtin_constant_p(count) && count == FLOAT_LANES) return load_floats(p);
#if FLOAT_LANES == 16
  return X86(maskz_loadu_ps)(first_lanes(count), p);
#else
  if (count == FLOAT_LANES) return load_floats(p);
#if FLOAT_LANES == 8
  // A masked load may not fault on the lanes that it skips, but under emulators it does.
  if ((uintptr_t)p % 4096 - 1 < 4096 - VECTOR_BYTES)
    return X86(maskload_ps)(p, (__m256i)first_lanes(count));
#endif
  floats v = {0};
  QNN_UNROLL for (int lane = 0; lane < FLOAT_LANES - 1; lane++) {
    if (lane < count) v[lane] = load_splat((const uint8_t *)p + 4 * lane)[0];
  }
  return v;
#endif
}

QNN_INLINE void store_some(void *p, floats v, ptrdiff_t count) {
#if FLOAT_LANES == 16
  if (__builtin_constant_p(count) && count == FLOAT_LANES) return store_floats(p, v);
  X86(mask_storeu_ps)(p, first_lanes(count), v);
#else
  if (__builtin_expect(count == FLOAT_LANES, 1)) return store_floats(p, v);
  uint8_t *at = p;
#if FLOAT_LANES == 8
  // AVX2's masked store is microcode on AMD's cores.
  __m128 rest = X86(castps256_ps128)(v);
  if (count & 4) memcpy(at, &rest, 16), at += 16, rest = X86(extractf128_ps)(v, 1);
#else
  floats rest = v;
#endif
  if (count & 2) memcpy(at, &rest, 8), at += 8, rest[0] = rest[2];
  if (count & 1) memcpy(at, &rest, 4);
#endif
}

QNN_INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
// Toward zero. CPUs differ on NaN and on values beyond int32, so the caller clamps first.
QNN_INLINE ints to_ints(floats x) { return __builtin_convertvector(x, ints); }

// One byte for each of the first `count` lanes. The values to store must be 0 to 255.
QNN_INLINE ints load_bytes(const void *p, ptrdiff_t count) {
#if FLOAT_LANES == 16
  return (ints)X86(cvtepu8_epi32)(_mm_maskz_loadu_epi8(first_lanes(count), p));
#else
  uint64_t bytes = 0;
  if (count == FLOAT_LANES) {
    memcpy(&bytes, p, FLOAT_LANES);
  } else {
    memcpy(&bytes, p, count);
  }
#if FLOAT_LANES == 8
  return (ints)X86(cvtepu8_epi32)(_mm_cvtsi64_si128(bytes));
#elif defined(FLOATS_neon)
  return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
#else
  ints v;
  EACH_LANE v[lane] = ((const uint8_t *)&bytes)[lane];
  return v;
#endif
#endif
}

QNN_INLINE void store_bytes(void *p, ints v, ptrdiff_t count) {
#if FLOAT_LANES == 16
  _mm_mask_storeu_epi8(p, first_lanes(count), X86(cvtepi32_epi8)((__m512i)v));
#else
#if FLOAT_LANES == 8
  const __m128i words =
      _mm_packs_epi32(X86(castsi256_si128)((__m256i)v), X86(extracti128_si256)((__m256i)v, 1));
  const uint64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(words, words));
#else
  typedef uint8_t four_bytes __attribute__((vector_size(4)));
  const four_bytes bytes = __builtin_convertvector(v, four_bytes);
#endif
  if (count == FLOAT_LANES) {
    memcpy(p, &bytes, FLOAT_LANES);
  } else {
    memcpy(p, &bytes, count);
  }
#endif
}

// Every NaN becomes the one that NumPy calls nan.
QNN_INLINE floats canonical(floats x) {
  return choose(is_nan(x), (floats)splat_int(0x7fc00000), x);
}

QNN_INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

// A NaN stays, and so does a zero of either sign at a bound of zero.
QNN_INLINE floats clamped(floats x, floats low, floats high) {
  return lesser(high, greater(low, x));
}

// NaN if either is. Of two equal values, such as -0 and +0, the second.
static inline floats minimum(floats a, floats b) { return choose(is_nan(a), a, lesser(a, b)); }
static inline floats maximum(floats a, floats b) { return choose(is_nan(a), a, greater(a, b)); }

// A reduction along a row gives element i to logical lane i % 16, which is lane i % FLOAT_LANES of
// vector i / FLOAT_LANES % GROUP_VECTORS.
#define GROUP_LANES 16
#define GROUP_VECTORS (GROUP_LANES / FLOAT_LANES)
typedef floats float_group[GROUP_VECTORS];

// Exchange each lane with the one whose number differs in the bit `distance`.
QNN_INLINE floats swap_lanes(floats v, const int distance) {
#if defined(__clang__)
  floats swapped;
  QNN_UNROLL EACH_LANE swapped[lane] = v[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

// The fixed tree: lane i takes in lane i + 8, then i + 4, i + 2 and i + 1. It gives lane 0.
QNN_INLINE float fold_group(const float_group group, floats (*const combine)(floats, floats)) {
#if GROUP_VECTORS == 4
  floats v = combine(combine(group[0], group[2]), combine(group[1], group[3]));
#elif GROUP_VECTORS == 2
  floats v = combine(group[0], group[1]);
#else
  floats v = combine(group[0], swap_lanes(group[0], 8));
#endif
  if (FLOAT_LANES >= 8) v = combine(v, swap_lanes(v, 4 % FLOAT_LANES));
  v = combine(v, swap_lanes(v, 2));
  return combine(v, swap_lanes(v, 1))[0];
}

static inline floats plus(floats a, floats b) { return a + b; }

#endif
