// The contract of the float kernels that multiply by weights; floats.h has the rules for all.
//
// Each output starts from its bias and takes one fused multiply-add for each input, in order.
// Strides and offsets are in bytes. Weights and biases hold whole vectors.
#ifndef QNN_FLOAT_TILES_H
#define QNN_FLOAT_TILES_H

#include "tiles.h"

// Infinite bounds leave a result as it is.
typedef struct {
  float low, high;
} qnn_bounds;

// Memory that will be needed soon. Tiles prefetch it evenly over the `columns` of a block of rows,
// since their short bursts of loads and stores leave the CPU's own prefetcher idle in between.
#define QNN_MOST_STREAMS 6
typedef struct {
  uintptr_t next[QNN_MOST_STREAMS], end[QNN_MOST_STREAMS];
  ptrdiff_t count, columns;
  ptrdiff_t current, pace;  // the tiles' own; they start at 0
} qnn_streams;

// Rows of input times packed weights. An input row is `run_count` runs of `run_length`
// floats. The weights are [strip][input][column], where a strip has the tile's `columns`, and the
// last what remains, rounded up to whole vectors. Strips hold `depth` inputs, of which the call
// takes those from `first_input` on: a long sum is continued by further calls.
#define QNN_FLOAT_PANEL 64  // columns that are whole strips at every width
typedef struct {
  const uint8_t *input;
  uint8_t *output;
  const ptrdiff_t *input_rows, *output_rows;
  ptrdiff_t rows, columns;
  const ptrdiff_t *run_offsets;
  ptrdiff_t run_count, run_length;
  uint32_t zero_runs;  // as for the integer tile
  const uint8_t *weights;
  ptrdiff_t depth, first_input;
  // If not 0, the weights are instead a plain matrix, with this stride from one input to the next.
  ptrdiff_t weight_stride;
  const float *bias;  // without one, the sums start from what the output holds
  // Without bounds the sums are unfinished: they are not clamped, and a NaN may be any NaN.
  const qnn_bounds *bounds;
  // Before the clamp, finished sums may take two more roundings. First the rows of `addend` are
  // added, which are read in whole vectors and count as zeros from `addend_columns` on. Then
  // negative sums are multiplied by their column's slope.
  const uint8_t *addend;
  ptrdiff_t addend_stride, addend_columns;
  const float *slopes;
  bool prefetches;  // the weights that follow these
  qnn_streams *streams;
} qnn_float_gemm_args;

typedef struct {
  void (*run)(const qnn_float_gemm_args *);
  int rows, columns, lanes;  // of the register tile
} qnn_float_gemm_kernel;

// Output i of an axis reads the inputs i * stride - before + tap * dilation that lie within `size`.
typedef struct {
  ptrdiff_t size, taps, stride, dilation, before;
  ptrdiff_t pitch;  // from one input to the next
} qnn_axis;

typedef struct {
  ptrdiff_t input, weights;
} qnn_kernel_row;

// Part of one output row of a depthwise convolution. It skips the taps that lie in the padding,
// and the caller lists only the rows of the kernel that do not. Weights are [vector of channels]
// [tap][lane], with `vector_bytes` for each vector. Inputs are read in whole vectors too.
typedef struct {
  const uint8_t *input;
  uint8_t *output;  // of the pixel `first`
  ptrdiff_t first, pixels, channels, output_pitch;
  qnn_axis columns;
  const qnn_kernel_row *rows;
  ptrdiff_t row_count;
  const uint8_t *weights;
  ptrdiff_t vector_bytes;
  const float *bias;
  qnn_bounds bounds;
} qnn_float_depthwise_args;

// Winograd's transforms are those of tiles.h, on floats; winograd/floats.h has the arithmetic.
// An output that they leave infinite or NaN is summed directly instead, from `pixels` as the input
// transform takes them and from `weights`, which are (column, 3, 3, depth) at `weight_strides`.
typedef struct {
  const float *bias;
  qnn_bounds bounds;
  const uint8_t *input;
  const ptrdiff_t *pixels;
  const uint8_t *weights;
  ptrdiff_t depth, weight_strides[4];
} qnn_winograd_finish;

// One step of one sequence. `sums` holds `units` floats for each gate, in ONNX's order. The sums
// are clamped to +-`clip`, and an LSTM's new cell to +-`cell_clip`. Gates take the sigmoid, or with
// a `slope` the hard one. All else takes tanh, or ReLU if the cell `rectifies`.
typedef struct {
  ptrdiff_t units;
  float clip, cell_clip, slope, middle;
  bool rectifies;
} qnn_cell;

// Each output along an axis weighs `count` inputs from its start on.
typedef struct {
  const ptrdiff_t *starts;
  const float *weights;
  ptrdiff_t count;
} qnn_taps;

// The layers' kernels at one width. Windows and blends count their channels in bytes.
typedef struct {
  qnn_float_gemm_kernel gemm;
  void (*depthwise)(const qnn_float_depthwise_args *);
  qnn_winograd_input winograd_input;
  void (*winograd_output)(uint8_t *output, const qnn_window *, const uint8_t *sums, ptrdiff_t pitch,
                          const qnn_winograd_finish *);
  void (*max_window)(uint8_t *output, const uint8_t *input, const qnn_window *);
  void (*average_window)(uint8_t *output, const uint8_t *input, const qnn_window *, float divisor);
  // Both give (1 - w) * first + w * second, or `first` where w is 0, for w = weight / 2^24.
  void (*blend_pixels)(uint8_t *output, const uint8_t *input, const qnn_blend *, ptrdiff_t pixels,
                       ptrdiff_t channels);
  void (*blend_rows)(uint8_t *output, const uint8_t *first, const uint8_t *second, int weight,
                     ptrdiff_t bytes);
  // Output row `y` of an image whose rows have `count` bytes.
  void (*filter_rows)(float *line, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count,
                      const qnn_taps *rows, ptrdiff_t y);
  // Four numbers from 0 to 255 for each pixel. It reads four floats of each, `pitch` apart.
  void (*filter_pixels)(int32_t *output, const float *line, ptrdiff_t pitch, ptrdiff_t pixels,
                        const qnn_taps *columns);
  void (*rnn_cell)(float *hidden, const float *sums, const qnn_cell *);
  void (*lstm_cell)(float *hidden, float *cell, const float *sums, const qnn_cell *);
  // Turn a GRU's first sum into the update gate, in place, and give the reset gate times `memory`.
  void (*gru_gates)(float *product, float *sums, const float *memory, const qnn_cell *);
  // Blend in the candidate, whose sum is the third, plus `addend` if there is one.
  void (*gru_update)(float *hidden, const float *sums, const float *addend, const qnn_cell *);
} qnn_float_layers;

#endif
