// The contract of the kernels that multiply by weights; kernels.h has the rules for all.
#ifndef QNN_TILES_H
#define QNN_TILES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define QNN_INLINE static inline __attribute__((always_inline))
// A loop over an array of accumulators must unroll fully, or the array leaves the registers.
#define QNN_UNROLL _Pragma("GCC unroll 36")

typedef struct {
  uint8_t zero_point, low, high;
} qnn_output_range;

// What a tile makes of each sum. The caller has proved that sum + bias fits int32, and for bytes
// the product too.
typedef enum {
  QNN_TO_SUMS,    // int32: sum + bias
  QNN_TO_FLOATS,  // float32: float(sum + bias) * multiplier
  QNN_TO_BYTES,   // clamp(rint(that float) + zero_point, low, high)
  // The same bytes, for a tile that `rectifies`, where zero_point and low are 0, high is 255,
  // |sum + bias| < 2^23 and the multiplier < 2^100. The bias has the bits of the float 2^23 added.
  // So a sum needs no conversion: as a float it is 2^23 + its value, or less if it is negative.
  QNN_TO_RECTIFIED,
} qnn_result;

QNN_INLINE ptrdiff_t result_bytes(qnn_result result) {
  return result == QNN_TO_BYTES || result == QNN_TO_RECTIFIED ? 1 : 4;
}

// The arrays have an element for each column, in whole vectors. A result reads only what it names.
typedef struct {
  qnn_result result;
  const int32_t *bias;
  const float *multiplier;
  qnn_output_range range;
} qnn_requantization;

// Multiplying kernels come in two element types. Bytes are uint8 inputs times int8 weights;
// words are int16 weights, which hold any `weight - zero_point` and Winograd's transforms.
// Small bytes are bytes too, for a matrix tile that is fastest where few inputs are large.
enum { QNN_BYTES, QNN_WORDS, QNN_SMALL_BYTES, QNN_ELEMENTS };

// That tile multiplies `byte - centre`. Where the centre is not 0, its weights are uint8 that have
// `weight_offset` added. It reads a copy, which its `split` makes of a block of rows for all the
// panels; a call then takes the block's rows from `first_row` on. Its depth is a span, stored as
// two groups of 4. Of a run, only `run_bytes` count, and `split` reads up to QNN_SPLIT_SLACK beyond
// each.
//
// The memory starts on a cache line, and holds for each row, and two more, QNN_SPLIT_ROW_BYTES and
// QNN_SPLIT_GROWTH times its bytes; and besides, a panel of words. `split` takes as `columns` those
// of all the panels. A row has fewer than 2^18 bytes, a block fewer than 2^16 rows.
enum { QNN_SPAN_BYTES = 8, QNN_SPLIT_SLACK = 32, QNN_SPLIT_GROWTH = 6, QNN_SPLIT_ROW_BYTES = 512 };
typedef struct {
  uint8_t *memory;
  ptrdiff_t first_row, run_bytes;
  uint8_t centre, weight_offset;
  // Inputs whose sizes add up to this times any weight fit int16. From 127 on; signed, below 255.
  int16_t limit;
  // Optional: row r has the centre centres[r * centre_step]. `centre` then only must not be 0.
  const uint8_t *centres;
  ptrdiff_t centre_step;
} qnn_split;

// Rows of input times one panel of weights. An input row is `run_count` runs of `run_bytes`
// each; with word weights the inputs are int16 too. The panel is [group][column][depth], where a
// group is `depth` consecutive elements of a run, and columns are rounded up to whole vectors.
//
// Patches follow the panel: further [lane][depth] groups, each for one vector of columns, that
// carry what a byte group cannot. Vector v has those numbered from
// patch_starts[v] up to patch_starts[v + 1]; patch p reads the input row at patch_offsets[p].
//
// A word tile with `has_spare_adders` takes `paired_bytes`, at least 32 and at most a third of its
// one run, and then gives int32 sums. It pairs each of these first words with the one
// `paired_bytes` later, and computes (x + w') * (x' + w) - x * x': one multiplication for two
// (Winograd, 1968). The caller proves that x + w fits int16, and puts the sum of -w * w' in the
// bias.
typedef struct {
  const uint8_t *input;
  uint8_t *output;
  const ptrdiff_t *input_rows, *output_rows;
  ptrdiff_t rows, columns;
  const ptrdiff_t *run_offsets;
  ptrdiff_t run_count, run_bytes;
  uint32_t zero_runs;  // bit i says that run i adds 0 to every row, so the kernel may skip it
  ptrdiff_t paired_bytes;
  qnn_split split;
  const uint8_t *weights;
  const ptrdiff_t *patch_starts, *patch_offsets;
  // The weights that the next call will read; the kernel may prefetch them as it goes.
  const uint8_t *next_weights;
  ptrdiff_t next_bytes;
  qnn_requantization requantization;
} qnn_gemm_args;

typedef struct {
  void (*run)(const qnn_gemm_args *);
  int rows, columns;  // of the register tile; no panel is wider
  int lanes, depth;
  int centre;  // 0, or 128 where the tile is given signed inputs, `byte - 128`
  // The tile adds the products of neighbouring groups in int16, so no weight may be -128 where
  // the one `depth` before it is. Each two such groups of a run are stored as one, twice as
  // deep. Patches are multiplied one at a time.
  bool joins_groups;
  // A call with one row and no patches may take the columns of several consecutive panels.
  bool joins_panels;
  bool rectifies;
  int multiply_adds_per_cycle;  // the peak, for choosing between algorithms
  // Optional: whether half of this CPU's vector pipes only add.
  bool (*has_spare_adders)(void);
  void (*split)(const qnn_gemm_args *);  // for small bytes
} qnn_gemm_kernel;

// Output bytes from `begin` up to `end` read a tap at `offset`; the others read the padding.
typedef struct {
  ptrdiff_t offset, begin, end;
} qnn_tap;

// Depthwise convolution of flat rows. The weights repeat every `period` bytes, a multiple of the
// channel count: output byte n * period + i sums input[n * input_period + i + offset] * weight over
// the taps. Between `inner_begin` and `inner_end` no tap reads the padding.
//
// Taps come in groups of `depth`, filled up with weights of 0. Each group applies to `height`
// consecutive input rows, which lets neighbouring output rows share loads: output row r starts at
// input row first_row + r * stride, and rows outside 0 to `input_rows` are padding. Height and
// stride are 3 or 5 and 1 or 2, or else both 1 with every tap listed. A tile may load `width` bytes
// wherever a tap points in a real row.
//
// Weights are [block][group][height][byte][depth], where a block covers `width` bytes of the
// period. Within a block the bytes, biases and multipliers are in the order that interleaving
// leaves them in vectors of `lanes` sums: [vector][16-byte lane][4]. The result is bytes or floats;
// all but `output_pitch` count elements of it.
typedef struct {
  const uint8_t *input;
  uint8_t *output;
  ptrdiff_t input_pitch, output_pitch;
  ptrdiff_t first_row, input_rows, rows;
  ptrdiff_t length, period, input_period;
  const qnn_tap *taps;
  ptrdiff_t tap_count, groups, inner_begin, inner_end;
  uint8_t padding;
  int height, stride;
  const uint8_t *weights;
  qnn_requantization requantization;
} qnn_depthwise_args;

typedef struct {
  void (*run)(const qnn_depthwise_args *);
  int width, lanes, depth;
  int centre;  // 0, or 128 where the tile multiplies `byte - 128`
  bool rectifies;
} qnn_depthwise_kernel;

// Winograd F(4x4, 3x3); transforms.h has the arithmetic. The input transform reads 36 pixels and
// writes 36 rows of int16, `pitch` apart; it rounds `channels` up to QNN_WINOGRAD_CHANNELS.
#define QNN_WINOGRAD_CHANNELS 32
typedef void (*qnn_winograd_input)(uint8_t *transformed, ptrdiff_t pitch, const uint8_t *input,
                                   const ptrdiff_t *pixels, ptrdiff_t channels);

// A rectangle of pixels with contiguous channels.
typedef struct {
  ptrdiff_t rows, columns, channels;
  ptrdiff_t row_stride, column_stride;
} qnn_window;

// Bilinear resizing blends values that have 7 fractional bits, with weights that have 15:
// first + (((second - first) * weight + 2^14) >> 15).
typedef struct {
  ptrdiff_t first, second, weight;
} qnn_blend;

// The output transform reads 36 rows of int32 sums, in whole vectors, and writes up to 4 x 4
// pixels of bytes or floats.
typedef void (*qnn_winograd_output)(uint8_t *output, const qnn_window *, const uint8_t *sums,
                                    ptrdiff_t pitch, const qnn_requantization *);

#endif
