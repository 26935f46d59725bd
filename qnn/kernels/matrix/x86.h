// The matrix tile of convolution, linear and Winograd: up to 24 accumulators (12 on AVX2).

#define GEMM_VECTORS (VECTOR_BYTES == 64 ? 4 : 2)
#define GEMM_ROWS 6
// Narrow panels take more rows; beyond 8 the row pointers no longer fit the registers.
#define GEMM_MOST_ROWS 8
#define LOW_TILE_BYTES 256  // of a row; the panel then stays in L1

QNN_INLINE vec broadcast_group(const uint8_t *p) {
  int32_t group;
  memcpy(&group, p, 4);
  return V(set1_epi32)(group);
}

QNN_INLINE void store_sums(const qnn_gemm_args *args, ptrdiff_t first, vec acc[][GEMM_VECTORS],
                           const int rows, const int vectors) {
  const ptrdiff_t last_lanes = args->columns - (vectors - 1) * LANES;
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    uint8_t *const row = args->output + args->output_rows[first + r];
    QNN_UNROLL for (int v = 0; v < vectors - 1; v++)
      store(row + v * VECTOR_BYTES, acc[r][v]);
    store_lanes(row + (vectors - 1) * VECTOR_BYTES, acc[r][vectors - 1], last_lanes);
  }
}

QNN_INLINE void store_bytes(const qnn_gemm_args *args, ptrdiff_t first, vec acc[][GEMM_VECTORS],
                            range_vectors range, const int rows, const int vectors,
                            const bool rectified) {
  uint8_t *const output = args->output;
  const ptrdiff_t *const offsets = args->output_rows + first, columns = args->columns;
  range.saturation_suffices = rectified;
  QNN_UNROLL for (int v = 0; v < vectors; v++) {
    const floats multiplier = V(loadu_ps)(args->requantization.multiplier + v * LANES);
    QNN_UNROLL for (int r = 0; r < rows; r++)
      acc[r][v] = rectified ? scale_rectified(acc[r][v], multiplier) : scale(acc[r][v], multiplier);
  }
  // Narrowing takes four vectors, so narrow panels do several rows at once.
  const int together = 4 / vectors, per_row = 4 / together;
  vec bytes[GEMM_MOST_ROWS];
  QNN_UNROLL for (int r = 0; r < rows; r += together) {
    vec four[4];
    QNN_UNROLL for (int i = 0; i < 4; i++) {
      const int row = r + i / per_row, v = i % per_row;
      four[i] = acc[row < rows ? row : r][v < vectors ? v : 0];
    }
    bytes[r / together] = in_order(narrow(four, range));
  }
  if (VECTOR_BYTES == 64 || __builtin_expect(columns == vectors * LANES, 1)) {
    const ptrdiff_t count = VECTOR_BYTES == 64 ? columns : vectors * LANES;
    QNN_UNROLL for (int r = 0; r < rows; r++)
      store_piece(output + offsets[r], bytes[r / together], r % together, together, count);
    return;
  }
  // Without masks a short store is long code, so the rows share it.
  uint8_t pieces[GEMM_MOST_ROWS * VECTOR_BYTES];
  QNN_UNROLL for (int r = 0; r < rows; r += together)
    store(pieces + r * vectors * LANES, bytes[r / together]);
  _Pragma("GCC unroll 1") for (int r = 0; r < rows; r++) {
    copy_short(output + offsets[r], pieces + r * vectors * LANES, columns);
  }
}

QNN_INLINE void gemm_store(const qnn_gemm_args *args, ptrdiff_t first, vec acc[][GEMM_VECTORS],
                           range_vectors range, const int rows, const int vectors) {
  switch (args->requantization.result) {
    case QNN_TO_RECTIFIED: store_bytes(args, first, acc, range, rows, vectors, true); break;
    case QNN_TO_BYTES: store_bytes(args, first, acc, range, rows, vectors, false); break;
    case QNN_TO_FLOATS:
      QNN_UNROLL for (int v = 0; v < vectors; v++) {
        const floats multiplier = V(loadu_ps)(args->requantization.multiplier + v * LANES);
        QNN_UNROLL for (int r = 0; r < rows; r++)
          acc[r][v] = (vec)(V(cvtepi32_ps)(acc[r][v]) * multiplier);
      }
      __attribute__((fallthrough));
    case QNN_TO_SUMS: store_sums(args, first, acc, rows, vectors);
  }
}

typedef struct {
  uintptr_t address, step;
} prefetcher;

// Spread the prefetching of the next panel evenly over this one's multiplications.
QNN_INLINE prefetcher plan_prefetch(const qnn_gemm_args *args, const int tall, const int vectors) {
  prefetcher ahead = {(uintptr_t)args->next_weights, 0};
  if (args->next_bytes) {
    const float groups = (args->rows + tall - 1) / tall * args->run_count * (args->run_bytes / 4);
    ahead.step = at_most(args->next_bytes / groups + 1, vectors > 2 ? 128 : 64);
  }
  return ahead;
}

QNN_INLINE void prefetch(prefetcher *ahead, const int vectors) {
  if (vectors * VECTOR_BYTES < 64) return;
  _mm_prefetch((const char *)ahead->address, _MM_HINT_T1);
  if (vectors > 2) _mm_prefetch((const char *)ahead->address + 64, _MM_HINT_T1);
  ahead->address += ahead->step;
}

QNN_INLINE void gemm_tile(const qnn_gemm_args *args, ptrdiff_t first, prefetcher *ahead,
                          range_vectors range, const int rows, const int vectors,
                          const int element) {
  const uint8_t *input[GEMM_MOST_ROWS];
  vec acc[GEMM_MOST_ROWS][GEMM_VECTORS];
  const int32_t *const bias = args->requantization.bias;
  QNN_UNROLL for (int r = 0; r < rows; r++)
    input[r] = args->input + args->input_rows[first + r];
  QNN_UNROLL for (int v = 0; v < vectors; v++) {
    const vec start = load(bias + v * LANES);
    QNN_UNROLL for (int r = 0; r < rows; r++)
      acc[r][v] = start;
  }

  const uint8_t *weights = args->weights;
  const ptrdiff_t *run = args->run_offsets, *const last_run = run + args->run_count;
  uint32_t zero_runs = args->zero_runs;
  do {
    if (__builtin_expect(zero_runs & 1, 0)) {
      weights += args->run_bytes / 4 * vectors * VECTOR_BYTES;
      continue;
    }
    ptrdiff_t k = *run;
    const ptrdiff_t end = k + args->run_bytes;
    do {
      vec w[GEMM_VECTORS];
      QNN_UNROLL for (int v = 0; v < vectors; v++, weights += VECTOR_BYTES)
        w[v] = load(weights);
      if (rows > 1) prefetch(ahead, vectors);  // one row reads as fast as memory delivers
      QNN_UNROLL for (int r = 0; r < rows; r++) {
        const vec x = broadcast_group(input[r] + k);
        QNN_UNROLL for (int v = 0; v < vectors; v++)
          acc[r][v] = dot(acc[r][v], x, w[v], element);
      }
    } while ((k += 4) != end);
  } while (zero_runs >>= 1, ++run != last_run);

  if (element == QNN_BYTES && args->patch_starts) {
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      for (ptrdiff_t p = args->patch_starts[v]; p < args->patch_starts[v + 1]; p++) {
        const vec w = load(weights);
        weights += VECTOR_BYTES;
        QNN_UNROLL for (int r = 0; r < rows; r++) {
          acc[r][v] =
              dot(acc[r][v], broadcast_group(input[r] + args->patch_offsets[p]), w, element);
        }
      }
    }
  }
  gemm_store(args, first, acc, range, rows, vectors);
}

// Advance `row` to `end`, running a statement for each tile, whose `height` is 4 or less. Tiles of
// one or two rows wait for their weights, so the last rows share a tile with others.
#define FINISH_ROWS(row, end, ...)                                                   \
  for (const int height = 4; end - row == 4 || end - row > 6; row += 4) __VA_ARGS__; \
  for (const int height = 3; end - row >= 3; row += 3) __VA_ARGS__;                  \
  for (const int height = 2; end - row == 2; row += 2) __VA_ARGS__;                  \
  for (const int height = 1; end - row == 1; row += 1) __VA_ARGS__

QNN_INLINE void gemm_panel(const qnn_gemm_args *shared, const int vectors, const int element) {
  const qnn_gemm_args args = *shared;  // a copy, which no store of bytes can alias
  const int tall = 2 * vectors > GEMM_VECTORS ? GEMM_ROWS : GEMM_MOST_ROWS;
  const range_vectors range = broadcast_range(args.requantization.range);
  // Lower tiles overlap their rounding better with the next one's products, but read more weights.
  const bool is_low = vectors > 2 && args.run_count * args.run_bytes <= LOW_TILE_BYTES;
  prefetcher ahead = plan_prefetch(&args, is_low ? 4 : tall, vectors);
  ptrdiff_t row = 0;
  for (; !is_low && (args.rows - row == tall || args.rows - row > tall + 2); row += tall) {
    gemm_tile(&args, row, &ahead, range, tall, vectors, element);
  }
  FINISH_ROWS(row, args.rows, gemm_tile(&args, row, &ahead, range, height, vectors, element));
}

// Define `name` from `panel(args, vectors, ...)`. Each width is a function of its own: in one large
// function the compiler starts to copy accumulators.
#define PANEL(name, vectors, panel, ...)                                              \
  static __attribute__((noinline)) void name##_##vectors(const qnn_gemm_args *args) { \
    if (vectors <= GEMM_VECTORS) panel(args, vectors, ##__VA_ARGS__);                 \
  }
#define WIDTHS(name, ...)                                                                   \
  PANEL(name, 1, __VA_ARGS__)                                                               \
  PANEL(name, 2, __VA_ARGS__)                                                               \
  PANEL(name, 3, __VA_ARGS__)                                                               \
  PANEL(name, 4, __VA_ARGS__) static void name(const qnn_gemm_args *args) {                 \
    static void (*const by_width[])(const qnn_gemm_args *) = {name##_1, name##_2, name##_3, \
                                                              name##_4};                    \
    by_width[(args->columns - 1) / LANES](args);                                            \
  }

#define PANEL_COLUMNS (GEMM_VECTORS * LANES)

QNN_INLINE void pass_panel(qnn_gemm_args *args) {
  args->weights += args->run_count * args->run_bytes * PANEL_COLUMNS;
  args->output += PANEL_COLUMNS * result_bytes(args->requantization.result);
  args->requantization.bias += PANEL_COLUMNS, args->requantization.multiplier += PANEL_COLUMNS;
}

// The same for a tile that `joins_panels`. One row times one panel is as quick as a call's setup.
#define GEMM(name, panel, ...)                                                  \
  WIDTHS(name##_panel, panel, __VA_ARGS__)                                      \
  static __attribute__((noinline)) void name##_row(const qnn_gemm_args *args) { \
    qnn_gemm_args own = *args;                                                  \
    ptrdiff_t left = own.columns;                                               \
    own.rows = 1, own.columns = PANEL_COLUMNS, own.next_bytes = 0;              \
    own.patch_starts = NULL;                                                    \
    for (; left >= PANEL_COLUMNS; left -= PANEL_COLUMNS, pass_panel(&own))      \
      panel(&own, GEMM_VECTORS, __VA_ARGS__);                                   \
    if (!left) return;                                                          \
    qnn_gemm_args rest = own; /* so that `own` stays in registers */            \
    rest.columns = left, name##_panel(&rest);                                   \
  }                                                                             \
  static void name(const qnn_gemm_args *args) {                                 \
    (args->columns > PANEL_COLUMNS ? name##_row : name##_panel)(args);          \
  }

#if VNNI
GEMM(gemm_bytes, gemm_panel, QNN_BYTES)
#endif
GEMM(gemm_words, gemm_panel, QNN_WORDS)
