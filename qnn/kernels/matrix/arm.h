// The loops of a matrix tile with 16 accumulators, which leaves 16 registers for its operands.
//
// The including file sets ELEMENT, DEPTH, TILE_ROWS and TILE_VECTORS, and defines the
// functions declared here. How a vector of columns uses its accumulators is its own affair.

#define GROUP_BYTES (ELEMENT == QNN_WORDS ? 2 * DEPTH : DEPTH)
typedef int32x4_t column_sums[16 / TILE_VECTORS];

QNN_INLINE void start_sums(column_sums acc, const int32_t *bias);

// Multiply `bytes` of each row, from `k` on: 16 or a smaller power of two, in whole groups.
QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors);

#ifdef LONG_STEP
// The same for a whole tile and a multiple of LONG_STEP bytes, scheduled for in-order cores.
QNN_INLINE void multiply_long(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                              const uint8_t *weights, ptrdiff_t bytes);
#endif

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row);

// Compute an address now, and in a register of its own.
QNN_INLINE const uint8_t *pinned(const uint8_t *address) {
  __asm__ volatile("" : "+r"(address));
  return address;
}

// Intrinsics take only a literal lane; `lane` is one of the four from `first` on.
#define BY_LANE(intrinsic, lane, first, ...)               \
  (lane == first       ? intrinsic(__VA_ARGS__, first)     \
   : lane == first + 1 ? intrinsic(__VA_ARGS__, first + 1) \
   : lane == first + 2 ? intrinsic(__VA_ARGS__, first + 2) \
                       : intrinsic(__VA_ARGS__, first + 3))

QNN_INLINE void store_wide(const qnn_gemm_args *args, ptrdiff_t first, column_sums *acc,
                           const int rows, const int vectors) {
  const qnn_requantization requantization = args->requantization;
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    uint8_t *const output = args->output + args->output_rows[first + r];
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      const ptrdiff_t columns = v + 1 < vectors ? LANES : args->columns - v * LANES;
      int32x4_t wide = row_sums(acc[v], r);
      if (requantization.result == QNN_TO_FLOATS) {
        wide = (int32x4_t)(vcvtq_f32_s32(wide) * vld1q_f32(requantization.multiplier + v * LANES));
      }
      store_first(output + v * VECTOR_BYTES, (uint8x16_t)wide, 4 * columns);
    }
  }
}

QNN_INLINE void store_bytes(const qnn_gemm_args *args, ptrdiff_t first, column_sums *acc,
                            const int rows, const int vectors) {
  const range_vectors range = broadcast_range(args->requantization.range);
  uint8_t *const output = args->output;
  const ptrdiff_t *const offsets = args->output_rows + first, columns = args->columns;
  float32x4_t multipliers[TILE_VECTORS];
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    multipliers[v] = vld1q_f32(args->requantization.multiplier + v * LANES);
  // Narrowing takes four vectors, so narrow panels do two rows at once.
  const int together = vectors <= 2 && rows > 1 ? 2 : 1, per_row = 4 / together;
  QNN_UNROLL for (int r = 0; r < rows; r += together) {
    int32x4_t four[4];
    QNN_UNROLL for (int i = 0; i < 4; i++) {
      const int v = i % per_row % vectors;
      four[i] = scale(row_sums(acc[v], r + i / per_row), multipliers[v]);
    }
    uint8x16_t bytes = narrow(four, range);
    QNN_UNROLL for (int i = 0; i < together; i++, bytes = vextq_u8(bytes, bytes, 8)) {
      if (__builtin_expect(columns == vectors * LANES, 1)) {
        store_first(output + offsets[r + i], bytes, vectors * LANES);
      } else {
        store_first(output + offsets[r + i], bytes, (vectors - 1) * LANES + columns % LANES);
      }
    }
  }
}

QNN_INLINE void gemm_tile(const qnn_gemm_args *args, ptrdiff_t first, const int rows,
                          const int vectors) {
  const int32_t *const bias = args->requantization.bias;
  const uint8_t *input[TILE_ROWS];
  column_sums acc[TILE_VECTORS];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    input[r] = args->input + args->input_rows[first + r];
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    start_sums(acc[v], bias + v * LANES);

  const uint8_t *weights = args->weights;
  const ptrdiff_t run_bytes = args->run_bytes, columns = vectors * LANES;
  const ptrdiff_t *run = args->run_offsets, *const last_run = run + args->run_count;
  uint32_t zero_runs = args->zero_runs;
  do {
    if (__builtin_expect(zero_runs & 1, 0)) {
      weights += run_bytes * columns;
      continue;
    }
    ptrdiff_t k = *run;
    const ptrdiff_t end = k + (run_bytes & -16);
#ifdef LONG_STEP
    if (rows == TILE_ROWS && vectors == TILE_VECTORS && run_bytes >= LONG_STEP) {
      const ptrdiff_t bytes = run_bytes & -LONG_STEP;
      multiply_long(acc, input, k, weights, bytes);
      k += bytes, weights += bytes * columns;
    }
#endif
    for (; k != end; k += 16, weights += 16 * columns) {
      multiply_groups(acc, input, k, weights, 16, rows, vectors);
    }
    QNN_UNROLL for (int bytes = 8; bytes >= GROUP_BYTES; bytes /= 2) {
      if (!(run_bytes & bytes)) continue;
      multiply_groups(acc, input, k, weights, bytes, rows, vectors);
      k += bytes, weights += bytes * columns;
    }
  } while (zero_runs >>= 1, ++run != last_run);

  if (ELEMENT == QNN_BYTES && args->patch_starts) {
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      for (ptrdiff_t p = args->patch_starts[v]; p < args->patch_starts[v + 1]; p++) {
        multiply_groups(acc + v, input, args->patch_offsets[p], weights, DEPTH, rows, 1);
        weights += DEPTH * LANES;
      }
    }
  }
  if (args->requantization.result == QNN_TO_BYTES) {
    store_bytes(args, first, acc, rows, vectors);
  } else {
    store_wide(args, first, acc, rows, vectors);
  }
}

QNN_INLINE void gemm_panel(const qnn_gemm_args *args, const int vectors) {
  ptrdiff_t row = 0;
  for (; row + TILE_ROWS <= args->rows; row += TILE_ROWS) gemm_tile(args, row, TILE_ROWS, vectors);
  for (; row < args->rows; row++) gemm_tile(args, row, 1, vectors);
}

static void gemm(const qnn_gemm_args *args) {
  const ptrdiff_t needed = (args->columns + LANES - 1) / LANES;
  if (needed == 1) gemm_panel(args, 1);
  if (needed == 2) gemm_panel(args, 2);
#if TILE_VECTORS == 4
  if (needed == 3) gemm_panel(args, 3);
  if (needed == 4) gemm_panel(args, 4);
#endif
}

#define GEMM_TILE \
  gemm, .rows = TILE_ROWS, .columns = TILE_VECTORS * LANES, .lanes = LANES, .depth = DEPTH
