// What differs between the x86 instruction sets. The including file sets VECTOR_BYTES and VNNI.
#include <immintrin.h>

#include "kernels.h"
#include "loops.h"

#define LANES (VECTOR_BYTES / 4)

QNN_INLINE ptrdiff_t within_vector(ptrdiff_t index) {
  return index < 0 ? 0 : at_most(index, VECTOR_BYTES);
}

// Copy 1 to 16 bytes as two pieces that may overlap. A call would spill every vector register.
QNN_INLINE void copy_short(uint8_t *target, const uint8_t *source, ptrdiff_t count) {
  if (count >= 8) {
    memcpy(target, source, 8), memcpy(target + count - 8, source + count - 8, 8);
  } else if (count >= 4) {
    memcpy(target, source, 4), memcpy(target + count - 4, source + count - 4, 4);
  } else {
    target[0] = source[0], target[count >> 1] = source[count >> 1];
    target[count - 1] = source[count - 1];
  }
}

#if VECTOR_BYTES == 64

#define V(operation) _mm512_##operation
typedef __m512i vec;
typedef __m512 floats;

QNN_INLINE __mmask64 first_bytes(ptrdiff_t count) { return ~0ull >> (64 - count); }

// Load or store the first `count` bytes, from 1 to a whole vector.
QNN_INLINE vec load_first(const void *p, ptrdiff_t count) {
  return _mm512_maskz_loadu_epi8(first_bytes(count), p);
}

QNN_INLINE void store_first(void *p, vec v, ptrdiff_t count) {
  _mm512_mask_storeu_epi8(p, first_bytes(count), v);
}

// Cut a vector into `pieces` (1, 2 or 4) and store the first `count` bytes of one of them.
QNN_INLINE void store_piece(void *p, vec v, const int piece, const int pieces, ptrdiff_t count) {
  if (pieces == 1) {
    store_first(p, v, count);
  } else if (pieces == 2) {
    const __m256i half = piece ? _mm512_extracti64x4_epi64(v, 1) : _mm512_castsi512_si256(v);
    _mm256_mask_storeu_epi8(p, first_bytes(count), half);
  } else {
    const __m128i quarter = piece == 0   ? _mm512_castsi512_si128(v)
                            : piece == 1 ? _mm512_extracti32x4_epi32(v, 1)
                            : piece == 2 ? _mm512_extracti32x4_epi32(v, 2)
                                         : _mm512_extracti32x4_epi32(v, 3);
    _mm_mask_storeu_epi8(p, first_bytes(count), quarter);
  }
}

// Packing works within 16-byte lanes; this puts the bytes of four packed vectors back in order.
QNN_INLINE vec in_order(vec packed) {
  return _mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), packed);
}

// Move the first 8 bytes of every 16-byte lane into the first half.
QNN_INLINE vec even_spans(vec v) {
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), v);
}

// Interleave the 16-byte lanes of two vectors.
QNN_INLINE void zip_lanes(vec *a, vec *b) {
  const vec low = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), first = *a;
  *a = _mm512_permutex2var_epi64(first, low, *b);
  *b = _mm512_permutex2var_epi64(first, low + 4, *b);
}

// Store the first `count` 4-byte lanes, from 1 to all.
QNN_INLINE void store_lanes(void *p, vec v, ptrdiff_t count) { store_first(p, v, 4 * count); }

QNN_INLINE vec load_bytes_as_words(const void *p) {
  return _mm512_cvtepu8_epi16(_mm256_loadu_si256(p));
}

QNN_INLINE vec load_bytes_as_sums(const void *p) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128(p));
}

QNN_INLINE vec load_to_every_lane(const void *p) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(p));
}

QNN_INLINE vec select_by_top_bit(vec if_clear, vec if_set, vec bytes) {
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), if_clear, if_set);
}

typedef __mmask64 byte_mask;

QNN_INLINE byte_mask bytes_between(ptrdiff_t begin, ptrdiff_t end) {
  begin = within_vector(begin), end = within_vector(end);
  return end > begin ? first_bytes(end - begin) << begin : 0;
}

QNN_INLINE vec select_bytes(vec if_clear, vec if_set, byte_mask mask) {
  return _mm512_mask_blend_epi8(mask, if_clear, if_set);
}

QNN_INLINE floats nan_to_zero(floats x) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), x);
}

#define VNNI_ENCODING ""
#define REGISTER "v"

#else

#define V(operation) _mm256_##operation
typedef __m256i vec;
typedef __m256 floats;

QNN_INLINE vec load_first(const void *p, ptrdiff_t count) {
  if (count == 32) return _mm256_loadu_si256(p);
  vec v = _mm256_setzero_si256();
  memcpy(&v, p, count);
  return v;
}

QNN_INLINE void store_half(void *p, __m128i v, ptrdiff_t count) {
  if (count == 16) {
    _mm_storeu_si128(p, v);
  } else if (count == 8) {
    _mm_storel_epi64(p, v);
  } else {
    const __m128i stored = v;
    copy_short(p, (const uint8_t *)&stored, count);
  }
}

QNN_INLINE void store_first(void *p, vec v, ptrdiff_t count) {
  if (count == 32) {
    _mm256_storeu_si256(p, v);
    return;
  }
  store_half(p, _mm256_castsi256_si128(v), count < 16 ? count : 16);
  if (count > 16) store_half((uint8_t *)p + 16, _mm256_extracti128_si256(v, 1), count - 16);
}

QNN_INLINE void store_piece(void *p, vec v, const int piece, const int pieces, ptrdiff_t count) {
  const __m128i half =
      2 * piece < pieces ? _mm256_castsi256_si128(v) : _mm256_extracti128_si256(v, 1);
  store_half(p, pieces == 4 && piece % 2 ? _mm_unpackhi_epi64(half, half) : half, count);
}

QNN_INLINE vec in_order(vec packed) {
  return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

QNN_INLINE vec even_spans(vec v) { return _mm256_permute4x64_epi64(v, _MM_SHUFFLE(3, 1, 2, 0)); }

QNN_INLINE void zip_lanes(vec *a, vec *b) {
  const vec first = *a;
  *a = _mm256_permute2x128_si256(first, *b, 0x20), *b = _mm256_permute2x128_si256(first, *b, 0x31);
}

QNN_INLINE void store_lanes(void *p, vec v, ptrdiff_t count) {
  const vec numbers = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  if (count == LANES) {
    _mm256_storeu_si256(p, v);
  } else {
    _mm256_maskstore_epi32(p, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), numbers), v);
  }
}

QNN_INLINE vec load_bytes_as_words(const void *p) {
  return _mm256_cvtepu8_epi16(_mm_loadu_si128(p));
}

QNN_INLINE vec load_bytes_as_sums(const void *p) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(p));
}

QNN_INLINE vec load_to_every_lane(const void *p) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(p));
}

QNN_INLINE vec select_by_top_bit(vec if_clear, vec if_set, vec bytes) {
  return _mm256_blendv_epi8(if_clear, if_set, bytes);
}

typedef vec byte_mask;
#define select_bytes select_by_top_bit

QNN_INLINE byte_mask bytes_between(ptrdiff_t begin, ptrdiff_t end) {
  const vec index = {0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110,
                     0x1f1e1d1c1b1a1918};
  return _mm256_cmpgt_epi8(_mm256_set1_epi8(within_vector(end)), index) &
         ~_mm256_cmpgt_epi8(_mm256_set1_epi8(within_vector(begin)), index);
}

QNN_INLINE floats nan_to_zero(floats x) {
  return _mm256_and_ps(x, _mm256_cmp_ps(x, x, _CMP_ORD_Q));
}

#define VNNI_ENCODING "%{vex%} "
#define REGISTER "x"

#endif

#define ZERO ((vec){0})

QNN_INLINE vec load(const void *p) {
  vec v;
  memcpy(&v, p, sizeof v);
  return v;
}

QNN_INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

// Add to each 32-bit lane the dot product of its two words, or with VNNI of its four bytes. This is
// assembly because compilers given the intrinsics copy and spill the accumulators.
QNN_INLINE vec dot(vec acc, vec x, vec w, const int element) {
#if VNNI
  if (element == QNN_WORDS) {
    __asm__(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+" REGISTER(acc) : REGISTER(x), REGISTER(w));
  } else {
    __asm__(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+" REGISTER(acc) : REGISTER(x), REGISTER(w));
  }
#else
  vec product;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+" REGISTER(acc), "=&" REGISTER(product)
          : REGISTER(x), REGISTER(w));
#endif
  return acc;
}

// The same with weights that the compiler may leave in memory, when it runs out of registers.
QNN_INLINE vec dot_anywhere(vec acc, vec x, const vec *w, const int element) {
#if VNNI
  if (element == QNN_WORDS) {
    __asm__(VNNI_ENCODING "vpdpwssd %2, %1, %0"
            : "+" REGISTER(acc)
            : REGISTER(x), REGISTER "m"(*w));
  } else {
    __asm__(VNNI_ENCODING "vpdpbusd %2, %1, %0"
            : "+" REGISTER(acc)
            : REGISTER(x), REGISTER "m"(*w));
  }
  return acc;
#else
  vec sum;
  __asm__("vpmaddwd %3, %2, %0\n\tvpaddd %1, %0, %0"
          : "=&" REGISTER(sum)
          : REGISTER "m"(acc), REGISTER(x), REGISTER "m"(*w));
  return sum;
#endif
}

// Add the dot product of the words x[0] + w[1] and x[1] + w[0]; tiles.h says why. Assembly, or
// compilers would make all the sums first and spill them.
QNN_INLINE vec paired_dot(vec acc, const vec x[2], const vec w[2]) {
  vec first, second;
  __asm__("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\t"
#if VNNI
          VNNI_ENCODING "vpdpwssd %1, %2, %0"
#else
          "vpmaddwd %1, %2, %2\n\tvpaddd %2, %0, %0"
#endif
          : "+" REGISTER(acc), "=&" REGISTER(first), "=&" REGISTER(second)
          : REGISTER(x[0]), REGISTER(x[1]), REGISTER(w[0]), REGISTER(w[1]));
  return acc;
}

typedef struct {
  vec zero_point, low, high;
  bool saturation_suffices;  // as after most ReLUs
} range_vectors;

QNN_INLINE range_vectors broadcast_range(qnn_output_range range) {
  return (range_vectors){V(set1_epi16)(range.zero_point), V(set1_epi8)(range.low),
                         V(set1_epi8)(range.high),
                         !range.zero_point && !range.low && range.high == 255};
}

QNN_INLINE vec scale(vec acc, floats multiplier) {
  return V(cvtps_epi32)(V(cvtepi32_ps)(acc) * multiplier);
}

// The same for QNN_TO_RECTIFIED. Adding to the exponent spares the multiplying pipes; it misses for
// a subnormal multiplier, with which every sum rounds to 0 anyway.
QNN_INLINE vec scale_rectified(vec acc, floats multiplier) {
  const floats excess = (floats)V(add_epi32)((vec)multiplier, V(set1_epi32)(23 << 23));
  return V(cvtps_epi32)(V(fmsub_ps)((floats)acc, multiplier, excess));
}

QNN_INLINE vec clamp_bytes(vec bytes, vec low, vec high) {
  return V(min_epu8)(V(max_epu8)(bytes, low), high);
}

// Saturate four vectors of rounded sums into one of bytes, lane by lane (see in_order).
QNN_INLINE vec narrow(const vec v[4], range_vectors range) {
  const vec first = V(packs_epi32)(v[0], v[1]), second = V(packs_epi32)(v[2], v[3]);
  if (range.saturation_suffices) return V(packus_epi16)(first, second);
  const vec bytes = V(packus_epi16)(V(adds_epi16)(first, range.zero_point),
                                    V(adds_epi16)(second, range.zero_point));
  return clamp_bytes(bytes, range.low, range.high);
}

// Spread two vectors of bytes over four of word pairs (a, b), in the order that `narrow` undoes.
QNN_INLINE void zip_words(vec pairs[4], vec a, vec b) {
  const vec low = V(unpacklo_epi8)(a, b), high = V(unpackhi_epi8)(a, b);
  pairs[0] = V(unpacklo_epi8)(low, ZERO);
  pairs[1] = V(unpackhi_epi8)(low, ZERO);
  pairs[2] = V(unpacklo_epi8)(high, ZERO);
  pairs[3] = V(unpackhi_epi8)(high, ZERO);
}
