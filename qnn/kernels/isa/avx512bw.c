// AVX-512 without dot products: Skylake servers.
#define TABLE qnn_avx512bw
#define VECTOR_BYTES 64
#define VNNI 0
#include "x86_table.h"
