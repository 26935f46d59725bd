// The word tile that trades multiplications for additions; tiles.h has the identity.
//
// Zen has four vector pipes, of which two multiply. With VNNI, two groups in pairs and a third one
// plain take two dot products and two additions, which keeps all four busy: three groups in the
// time of two. Without it the instructions are as many as before, but wait less for those two.

#define PAIRED_ROWS 4

static bool is_zen(void) { return __builtin_cpu_is("amd"); }

// Return the sum of x * x' of each row, in element r of every 16-byte lane.
QNN_INLINE vec input_products(const uint8_t *const *input, ptrdiff_t paired, const int rows) {
  vec sum[PAIRED_ROWS] = {0};
  for (ptrdiff_t k = 0; k < paired; k += VECTOR_BYTES) {
    const byte_mask own = bytes_between(0, paired - k);
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      const uint8_t *x = input[r] + k;
      sum[r] = dot(sum[r], select_bytes(ZERO, load(x), own), load(x + paired), QNN_WORDS);
    }
  }
  const vec ab = V(add_epi32)(V(unpacklo_epi32)(sum[0], sum[1]), V(unpackhi_epi32)(sum[0], sum[1]));
  const vec cd = V(add_epi32)(V(unpacklo_epi32)(sum[2], sum[3]), V(unpackhi_epi32)(sum[2], sum[3]));
  vec all = V(add_epi32)(V(unpacklo_epi64)(ab, cd), V(unpackhi_epi64)(ab, cd));
  QNN_UNROLL for (int bytes = VECTOR_BYTES; bytes > 16; bytes /= 2) {
    vec other = all;
    zip_lanes(&all, &other);
    all = V(add_epi32)(all, other);
  }
  return all;
}

QNN_INLINE void plain_group(vec acc[][GEMM_VECTORS], const uint8_t *const *input, ptrdiff_t k,
                            const uint8_t *weights, const int rows, const int vectors) {
  vec w[GEMM_VECTORS];
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    w[v] = load(weights + v * VECTOR_BYTES);
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const vec x = broadcast_group(input[r] + k);
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = dot(acc[r][v], x, w[v], QNN_WORDS);
  }
}

QNN_INLINE void paired_tile(const qnn_gemm_args *args, ptrdiff_t first, prefetcher *ahead,
                            const int rows, const int vectors) {
  const ptrdiff_t paired = args->paired_bytes, scale = vectors * LANES;
  const uint8_t *input[PAIRED_ROWS], *weights = args->weights;
  vec acc[PAIRED_ROWS][GEMM_VECTORS];
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    input[r] = args->input + args->input_rows[first + r] + args->run_offsets[0];
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = load(args->requantization.bias + v * LANES);
  }
  const vec excess = input_products(input, paired, rows);

  for (ptrdiff_t k = 0; k < paired; k += 4, weights += 4 * scale) {
    vec w[GEMM_VECTORS][2];
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      w[v][0] = load(weights + v * VECTOR_BYTES);
      w[v][1] = load(weights + paired * scale + v * VECTOR_BYTES);
    }
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      const vec x[2] = {broadcast_group(input[r] + k), broadcast_group(input[r] + k + paired)};
      QNN_UNROLL for (int v = 0; v < vectors; v++)
        acc[r][v] = paired_dot(acc[r][v], x, w[v]);
    }
    plain_group(acc, input, k + 2 * paired, weights + 2 * paired * scale, rows, vectors);
    QNN_UNROLL for (int group = 0; group < 3; group++)
      prefetch(ahead, vectors);
  }
  for (ptrdiff_t k = 3 * paired; k < args->run_bytes; k += 4) {
    plain_group(acc, input, k, args->weights + k * scale, rows, vectors);
  }

  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const vec own = (vec)V(permutevar_ps)((floats)excess, V(set1_epi32)(r));
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = V(sub_epi32)(acc[r][v], own);
  }
  store_sums(args, first, acc, rows, vectors);
}

QNN_INLINE void paired_panel(const qnn_gemm_args *shared, const int vectors) {
  const qnn_gemm_args args = *shared;
  prefetcher ahead = plan_prefetch(&args, PAIRED_ROWS, vectors);
  ptrdiff_t row = 0;
  FINISH_ROWS(row, args.rows, paired_tile(&args, row, &ahead, height, vectors));
}

WIDTHS(gemm_paired, paired_panel)

static void gemm_paired_words(const qnn_gemm_args *args) {
  (args->paired_bytes ? gemm_paired : gemm_words)(args);
}
