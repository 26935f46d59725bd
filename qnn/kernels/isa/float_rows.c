// The float kernels that map or reduce rows, at one width.
#include "floats.h"

void FLOAT_ENTRY(rows)(qnn_kernels *table) {}
