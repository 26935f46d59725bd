// The float kernels with weights or windows, at one width.
// clang-format off: each header builds on those before it
#include "../rows/float_math.h"
#include "../matrix/floats.h"
#include "../depthwise/floats.h"
#include "../winograd/floats.h"
#include "../pooling/floats.h"
#include "../resize/floats.h"
#include "../resize/frames.h"
#include "../recurrent/floats.h"
// clang-format on

void FLOAT_ENTRY(layers)(qnn_kernels *table) {
  table->floats = (qnn_float_layers){
      .gemm = {float_gemm, .rows = WIDE_ROWS, .columns = STRIP_COLUMNS, .lanes = FLOAT_LANES},
      .depthwise = float_depthwise,
      .winograd_input = float_winograd_input,
      .winograd_output = float_winograd_output,
      .max_window = float_max_window,
      .average_window = float_average_window,
      .blend_pixels = float_blend_pixels,
      .blend_rows = float_blend_rows,
      .filter_rows = filter_rows,
      .filter_pixels = filter_pixels,
      .rnn_cell = rnn_cell,
      .lstm_cell = lstm_cell,
      .gru_gates = gru_gates,
      .gru_update = gru_update,
  };
}
