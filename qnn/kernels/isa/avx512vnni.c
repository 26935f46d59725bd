// AVX-512 with dot products: Cascade Lake, Zen 4 and later.
#define TABLE qnn_avx512vnni
#define VECTOR_BYTES 64
#define VNNI 1
#include "x86_table.h"
