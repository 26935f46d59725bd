// The float kernels that map or reduce rows, at one width.
// clang-format off: each header builds on those before it
#include "../rows/floats.h"
#include "../reductions/floats.h"
#include "../copies/wide.h"
#include "../dynamic/floats.h"
// clang-format on

void FLOAT_ENTRY(rows)(qnn_kernels *table) {
#define ENTER(name, types) table->name = name##_row;
  QNN_FLOAT_MAPS(ENTER)
  QNN_FLOAT_REDUCERS(ENTER)
  table->float_range = float_range;
  table->scale_sums = scale_sums;
  table->fill_runs = fill_runs;
  table->transpose_words = transpose_words;
}
