// The loops of the row and pooling kernels, for any vector width.

QNN_INLINE ptrdiff_t at_most(ptrdiff_t count, ptrdiff_t limit) {
  return count < limit ? count : limit;
}

// Run a statement with `i` and `n`: the start and the length of each vector of a row.
#define FOR_EACH_VECTOR(count, width, ...)                               \
  {                                                                      \
    ptrdiff_t i = 0;                                                     \
    for (const ptrdiff_t n = width; i + n <= count; i += n) __VA_ARGS__; \
    const ptrdiff_t n = count - i;                                       \
    if (n) __VA_ARGS__;                                                  \
  }

// Run a statement with the window `w`. The usual sizes become constants, which unrolls their loops.
#define WITH_WINDOW(window, ...)              \
  const qnn_window w = *window;               \
  if (w.rows == 3 && w.columns == 3) {        \
    __VA_ARGS__;                              \
  } else if (w.rows == 2 && w.columns == 2) { \
    __VA_ARGS__;                              \
  } else {                                    \
    __VA_ARGS__;                              \
  }

// Whole, overlapping moves of the widest size that fits need no masks.
static inline void copy_runs(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                             ptrdiff_t input_stride, ptrdiff_t count, ptrdiff_t bytes) {
#define COPY_RUNS(width)                                                                           \
  if (width <= VECTOR_BYTES && bytes >= width) {                                                   \
    for (; count > 0; count--, output += output_stride, input += input_stride) {                   \
      if (width == VECTOR_BYTES) {                                                                 \
        for (ptrdiff_t i = 0; i < bytes - width; i += width) memcpy(output + i, input + i, width); \
      } else if (width > 1) {                                                                      \
        memcpy(output, input, width);                                                              \
      }                                                                                            \
      memcpy(output + bytes - width, input + bytes - width, width);                                \
    }                                                                                              \
    return;                                                                                        \
  }
  COPY_RUNS(64)
  COPY_RUNS(32)
  COPY_RUNS(16)
  COPY_RUNS(8)
  COPY_RUNS(4)
  COPY_RUNS(2)
  COPY_RUNS(1)
}
