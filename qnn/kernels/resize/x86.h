// The end of a segmentation network: bilinear resizing, and the best class of each pixel.

QNN_INLINE vec blend(vec first, vec second, vec weight) {
  return V(add_epi16)(first, V(mulhrs_epi16)(V(sub_epi16)(second, first), weight));
}

QNN_INLINE vec load_with_fraction(const uint8_t *p, ptrdiff_t count) {
  return V(slli_epi16)(load_row_as_words(p, count), 7);
}

static void blend_pixels(int16_t *output, const uint8_t *input, const qnn_blend *blends,
                         ptrdiff_t pixels, ptrdiff_t channels) {
  for (ptrdiff_t x = 0; x < pixels; x++, output += channels) {
    const uint8_t *first = input + blends[x].first, *second = input + blends[x].second;
    const vec weight = V(set1_epi16)(blends[x].weight);
    FOR_EACH_VECTOR(channels, VECTOR_BYTES / 2, {
      store(output + i,
            blend(load_with_fraction(first + i, n), load_with_fraction(second + i, n), weight));
    });
  }
}

// Packing leaves the 8-byte groups of two vectors alternating; this puts them back in order.
QNN_INLINE vec halves_in_order(vec packed) {
#if VECTOR_BYTES == 64
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
#else
  return _mm256_permute4x64_epi64(packed, 0xd8);
#endif
}

static void blend_rows(uint8_t *output, const int16_t *first, const int16_t *second, int weight,
                       ptrdiff_t count, const qnn_average *average) {
  const vec weights = V(set1_epi16)(weight), bias = V(set1_epi16)(average->bias);
  const vec one = V(set1_epi16)(1), under_half = V(set1_epi16)(63);
  const floats multiplier = V(set1_ps)(average->multiplier);
  const range_vectors range = broadcast_range(average->range);
  const bool keeps_scale = average->multiplier == 0x1p-7f;  // then a shift rounds, ties to even
  FOR_EACH_VECTOR(count, VECTOR_BYTES, {
    vec rounded[2];
    QNN_UNROLL for (int half = 0; half < 2; half++) {
      const ptrdiff_t at = i + half * VECTOR_BYTES / 2;
      const vec sum = V(add_epi16)(blend(load(first + at), load(second + at), weights), bias);
      if (keeps_scale) {
        const vec nudge = V(add_epi16)(V(srli_epi16)(sum, 7) & one, under_half);
        rounded[half] = V(srai_epi16)(V(add_epi16)(sum, nudge), 7);
      } else {
        const vec sign = V(srai_epi16)(sum, 15);
        rounded[half] = V(packs_epi32)(rescale(V(unpacklo_epi16)(sum, sign), multiplier),
                                       rescale(V(unpackhi_epi16)(sum, sign), multiplier));
      }
      rounded[half] = V(adds_epi16)(rounded[half], range.zero_point);
    }
    const vec bytes = halves_in_order(V(packus_epi16)(rounded[0], rounded[1]));
    store_row(output + i, clamp_bytes(bytes, range.low, range.high), n);
  });
}

// Each byte becomes a word, its complement above its index, so the least word is the answer.
QNN_INLINE __m256i ranked(const uint8_t *p, __m256i indices) {
  return _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)p)), 8) ^ indices;
}

static void arg_max(int64_t *output, const uint8_t *input, ptrdiff_t rows, ptrdiff_t count) {
  const __m256i lanes = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const ptrdiff_t last = (count - 1) / 16 * 16;
  const __m256i beyond = _mm256_cmpgt_epi16(lanes, _mm256_set1_epi16(count - 1 - last));
  const __m256i first_indices = lanes | _mm256_set1_epi16(-256);
  const __m256i last_indices = _mm256_add_epi16(first_indices, _mm256_set1_epi16(last));
  for (ptrdiff_t row = 0; row < rows; row++, input += count) {
    if (count > 256) {
      output[row] = find_maximum(input, count);
      continue;
    }
    __m256i least = ranked(input + last, last_indices) | beyond, indices = first_indices;
    for (ptrdiff_t i = 0; i < last; i += 16) {
      least = _mm256_min_epu16(least, ranked(input + i, indices));
      indices = _mm256_add_epi16(indices, _mm256_set1_epi16(16));
    }
    const __m128i half =
        _mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256(least, 1));
    output[row] = (uint8_t)_mm_cvtsi128_si32(_mm_minpos_epu16(half));
  }
}
