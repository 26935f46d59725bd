// The float kernels with weights or windows, at one width.
#include "floats.h"

void FLOAT_ENTRY(layers)(qnn_kernels *table) {}
