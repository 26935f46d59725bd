// The tile for inputs that are mostly small, as after a ReLU, on CPUs without dot products.
//
// Four bytes that sum to at most 256 cannot leave int16, whatever their int8 weights. So the pair
// products of a span's two groups add up in 16 bits: 5 instructions, where words take 8.

#define SMALL_ROWS 4
#define LOW_BITS 6  // four bytes of so many bits are small

QNN_INLINE unsigned split_vector(uint8_t *small, const uint8_t *input, ptrdiff_t count) {
  const vec x = load_first(input, count), pairs = V(maddubs_epi16)(x, V(set1_epi8)(1));
  const vec fours = V(add_epi16)(pairs, V(shuffle_epi32)(pairs, _MM_SHUFFLE(2, 3, 0, 1)));
  const vec excess = V(subs_epu16)(fours, V(set1_epi16)(256));
  store(small, x & ((excess == ZERO) | V(set1_epi8)((1 << LOW_BITS) - 1)));
  return nonzero_spans(excess);
}

static bool split_inputs(uint8_t *small, uint8_t *marks, const uint8_t *input, ptrdiff_t count) {
  unsigned any = 0;
  FOR_EACH_VECTOR(count, 8 * QNN_SPAN_BYTES, {
    unsigned bits = split_vector(small + i, input + i, at_most(n, VECTOR_BYTES));
    if (n > VECTOR_BYTES) bits |= split_vector(small + i + 32, input + i + 32, n - 32) << 4;
    any |= *marks++ = bits;
  });
  return any;
}

// Add `factor` times the products of a span. Assembly, for the same reason as `dot`.
QNN_INLINE vec span_dot(vec acc, const vec x[2], const vec w[2], vec factor) {
  vec first, second;
  __asm__(
      "vpmaddubsw %5, %3, %1\n\tvpmaddubsw %6, %4, %2\n\tvpaddw %2, %1, %1\n\t"
      "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
      : "+" REGISTER(acc), "=&" REGISTER(first), "=&" REGISTER(second)
      : REGISTER(x[0]), REGISTER(x[1]), REGISTER(w[0]), REGISTER(w[1]), ONES_OPERAND(factor));
  return acc;
}

QNN_INLINE void load_span_weights(vec w[][2], const uint8_t *weights, const int vectors) {
  QNN_UNROLL for (int i = 0; i < 2 * vectors; i++)
    w[i % vectors][i / vectors] = load(weights + i * VECTOR_BYTES);
}

// Add the products of the high bits that the marked spans of a run have lost.
QNN_INLINE void add_high_bits(vec *acc, const qnn_gemm_args *args, const uint8_t *run,
                              const uint8_t *weights, const int vectors) {
  const size_t first = (size_t)(run - args->split.small) / QNN_SPAN_BYTES;
  const size_t spans = (size_t)args->run_bytes / QNN_SPAN_BYTES;
  for (size_t done = 0; done < spans; done += 56) {
    uint64_t marks;
    memcpy(&marks, args->split.marks + (first + done) / 8, 8);
    marks = marks >> first % 8 & ((1ull << at_most(spans - done, 56)) - 1);
    for (; marks; marks &= marks - 1) {
      const size_t span = done + __builtin_ctzll(marks);
      const uint8_t *whole = args->split.whole + (first + span) * QNN_SPAN_BYTES;
      vec x[2], w[GEMM_VECTORS][2];
      QNN_UNROLL for (int g = 0; g < 2; g++) {
        x[g] =
            V(srli_epi16)(broadcast_group(whole + 4 * g), LOW_BITS) & V(set1_epi8)(255 >> LOW_BITS);
      }
      load_span_weights(w, weights + span * 2 * vectors * VECTOR_BYTES, vectors);
      QNN_UNROLL for (int v = 0; v < vectors; v++)
        acc[v] = span_dot(acc[v], x, w[v], V(set1_epi16)(1 << LOW_BITS));
    }
  }
}

QNN_INLINE void small_tile(const qnn_gemm_args *args, ptrdiff_t first, prefetcher *ahead,
                           range_vectors range, const int rows, const int vectors) {
  const ptrdiff_t run_weights = args->run_bytes * vectors * LANES;
  const uint8_t *input[SMALL_ROWS];
  vec acc[SMALL_ROWS][GEMM_VECTORS];
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    input[r] = args->input + args->input_rows[first + r];
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = load(args->requantization.bias + v * LANES);
  }

  const uint8_t *weights = args->weights;
  const ptrdiff_t *run = args->run_offsets, *const last_run = run + args->run_count;
  uint32_t zero_runs = args->zero_runs;
  do {
    if (__builtin_expect(zero_runs & 1, 0)) {
      weights += run_weights;
      continue;
    }
    ptrdiff_t k = *run;
    const ptrdiff_t end = k + args->run_bytes;
    do {
      vec w[GEMM_VECTORS][2];
      load_span_weights(w, weights, vectors);
      weights += 2 * vectors * VECTOR_BYTES;
      if (rows > 1) prefetch(ahead, vectors), prefetch(ahead, vectors);
      QNN_UNROLL for (int r = 0; r < rows; r++) {
        const vec x[2] = {broadcast_group(input[r] + k), broadcast_group(input[r] + k + 4)};
        QNN_UNROLL for (int v = 0; v < vectors; v++)
          acc[r][v] = span_dot(acc[r][v], x, w[v], V(set1_epi16)(1));
      }
    } while ((k += QNN_SPAN_BYTES) != end);
    if (!args->split.marks) continue;
    QNN_UNROLL for (int r = 0; r < rows; r++)
      add_high_bits(acc[r], args, input[r] + *run, weights - run_weights, vectors);
  } while (zero_runs >>= 1, ++run != last_run);
  gemm_store(args, first, acc, range, rows, vectors);
}

QNN_INLINE void small_panel(const qnn_gemm_args *shared, const int vectors) {
  const qnn_gemm_args args = *shared;
  const range_vectors range = broadcast_range(args.requantization.range);
  prefetcher ahead = plan_prefetch(&args, SMALL_ROWS, vectors);
  ptrdiff_t row = 0;
  FINISH_ROWS(row, args.rows, small_tile(&args, row, &ahead, range, height, vectors));
}

GEMM(gemm_small, small_panel)
