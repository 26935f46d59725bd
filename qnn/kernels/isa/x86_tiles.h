// The x86 kernels that multiply by weights, and their entries in the table.
#include "../depthwise/x86.h"
#include "../matrix/x86.h"

// Every Zen with VNNI has AVX-512 too.
#if VNNI == (VECTOR_BYTES == 64)
#include "../matrix/x86_paired.h"
#define WORD_GEMM gemm_paired_words
#define SPARE_ADDERS is_zen
#else
#define WORD_GEMM gemm_words
#define SPARE_ADDERS NULL
#endif

#if VNNI && VECTOR_BYTES == 64
#include "../matrix/x86_shallow.h"
#define BYTE_GEMM gemm_any_bytes
#elif VNNI
#define BYTE_GEMM gemm_bytes
#else
#define BYTE_GEMM NULL
#endif

typedef int16_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t sums __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_sums __attribute__((vector_size(VECTOR_BYTES)));

QNN_INLINE words load_widened(const uint8_t *p) { return (words)load_bytes_as_words(p); }

QNN_INLINE void store_pixels(uint8_t *output, ptrdiff_t stride, ptrdiff_t pixels,
                             ptrdiff_t channels, const signed_sums *acc, const float *multiplier,
                             qnn_result result, qnn_output_range range) {
  if (result == QNN_TO_FLOATS) {
    QNN_UNROLL for (int x = 0; x < 4; x++) {
      const floats real = V(cvtepi32_ps)((vec)acc[x]) * V(loadu_ps)(multiplier);
      if (x < pixels) store_lanes(output + x * stride, (vec)real, channels);
    }
    return;
  }
  vec rounded[4];
  QNN_UNROLL for (int x = 0; x < 4; x++)
    rounded[x] = scale((vec)acc[x], V(loadu_ps)(multiplier));
  const vec bytes = in_order(narrow(rounded, broadcast_range(range)));
  QNN_UNROLL for (int x = 0; x < 4; x++) {
    if (x < pixels) store_piece(output + x * stride, bytes, x, 4, channels);
  }
}

#include "../winograd/transforms.h"

// Two dot products a cycle with VNNI. Without it one takes two instructions, on two
// ports of 64 bytes or three of 32.
#define PORTS (VNNI || VECTOR_BYTES == 64 ? 2 : 3)
#define GEMM_PANEL                                                            \
  .columns = PANEL_COLUMNS, .lanes = LANES, .has_spare_adders = SPARE_ADDERS, \
  .joins_panels = true, .rectifies = true
#if VNNI
#define BYTE_DEPTHWISE depthwise_bytes
#define SMALL_GEMM NULL
#else
#include "../matrix/x86_small.h"
#define BYTE_DEPTHWISE NULL
#define SMALL_GEMM gemm_small, .split = split_inputs, .rows = SMALL_ROWS
#endif

#define TILES                                                                               \
  .gemm[QNN_BYTES] = {BYTE_GEMM, GEMM_PANEL, .rows = GEMM_ROWS, .depth = 4,                 \
                      .multiply_adds_per_cycle = PORTS * 4 * LANES},                        \
  .gemm[QNN_WORDS] = {WORD_GEMM, GEMM_PANEL, .rows = GEMM_ROWS, .depth = 2,                 \
                      .multiply_adds_per_cycle = PORTS * 2 * LANES / (VNNI ? 1 : 2)},       \
  .gemm[QNN_SMALL_BYTES] = {SMALL_GEMM, GEMM_PANEL, .depth = QNN_SPAN_BYTES,                \
                            .multiply_adds_per_cycle = PORTS * 8 * LANES / 5},              \
  .depthwise[QNN_BYTES] = {BYTE_DEPTHWISE, .width = 4 * LANES, .lanes = LANES, .depth = 4,  \
                           .rectifies = true},                                              \
  .depthwise[QNN_WORDS] = {depthwise_words, .width = 2 * LANES, .lanes = LANES, .depth = 2, \
                           .rectifies = true},                                              \
  .winograd_input = winograd_input, .winograd_output = winograd_output
