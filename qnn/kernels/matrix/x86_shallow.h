// The byte tile for rows so short that a panel's weights stay in registers, as in first layers and
// in the early expansions of mobile networks. Without an inner loop, the CPU overlaps the rounding
// of some rows with the products of the next.

#define SHALLOW_GROUPS 9

// Take rows while they fill a tile, and return how many.
QNN_INLINE ptrdiff_t shallow_rows(const qnn_gemm_args *shared, const int vectors,
                                  const int groups) {
  const qnn_gemm_args args = *shared;
  const range_vectors range = broadcast_range(args.requantization.range);
  const int rows = 4 / vectors * 2;
  vec w[SHALLOW_GROUPS][GEMM_VECTORS], bias[GEMM_VECTORS];
  const uint8_t *starts[SHALLOW_GROUPS];
  ptrdiff_t run = 0, k = 0, first = 0;
  QNN_UNROLL for (int g = 0; g < groups; g++) {
    starts[g] = args.input + args.run_offsets[run] + k;
    if ((k += 4) == args.run_bytes) k = 0, run++;
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      w[g][v] = load(args.weights + (g * vectors + v) * VECTOR_BYTES);
  }
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    bias[v] = load(args.requantization.bias + v * LANES);
  for (; first + rows <= args.rows; first += rows) {
    vec acc[GEMM_MOST_ROWS][GEMM_VECTORS];
    const uint8_t *const *hidden = starts;
    __asm__ volatile(""
                     : "+r"(hidden));  // or the compiler keeps more pointers than it has registers
    QNN_UNROLL for (int g = 0; g < groups; g++) {
      QNN_UNROLL for (int r = 0; r < rows; r++) {
        const vec x = broadcast_group(hidden[g] + args.input_rows[first + r]);
        QNN_UNROLL for (int v = 0; v < vectors; v++)
          acc[r][v] = dot_anywhere(g ? acc[r][v] : bias[v], x, &w[g][v], QNN_BYTES);
      }
    }
    if (args.requantization.result == QNN_TO_RECTIFIED) {
      store_bytes(&args, first, acc, range, rows, vectors, true);
    } else {
      store_bytes(&args, first, acc, range, rows, vectors, false);
    }
  }
  return first;
}

QNN_INLINE void shallow_panel(const qnn_gemm_args *args, const int vectors) {
  qnn_gemm_args rest = *args;
  ptrdiff_t done = 0;
  QNN_UNROLL for (int groups = 1; groups <= SHALLOW_GROUPS; groups++) {
    if (args->run_count * args->run_bytes == 4 * groups) done = shallow_rows(args, vectors, groups);
  }
  rest.input_rows += done, rest.output_rows += done, rest.rows -= done;
  if (rest.rows) gemm_bytes(&rest);
}

WIDTHS(gemm_shallow, shallow_panel)

static void gemm_any_bytes(const qnn_gemm_args *args) {
  const bool plain = !args->patch_starts && result_bytes(args->requantization.result) == 1;
  const bool shallow = args->run_count * args->run_bytes <= 4 * SHALLOW_GROUPS;
  (plain && shallow && args->rows >= GEMM_MOST_ROWS ? gemm_shallow : gemm_bytes)(args);
}
