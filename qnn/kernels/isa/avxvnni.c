// AVX2 with 256-bit dot products: Alder Lake, Sierra Forest and later.
#define TABLE qnn_avxvnni
#define VECTOR_BYTES 32
#define VNNI 1
#include "x86_table.h"
