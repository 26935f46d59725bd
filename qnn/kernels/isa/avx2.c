// AVX2: Haswell, Zen and later.
#define TABLE qnn_avx2
#define VECTOR_BYTES 32
#define VNNI 0
#include "x86_table.h"
