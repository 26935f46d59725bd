// Which instruction sets this build holds, and which of them this CPU runs.
#include "kernels.h"

// Define the function that adds every float kernel of one width to a table. There is a line for
// each of the sources that setup.py lists as FLOAT_SOURCES.
#define ADD_FAMILY(family, width)                            \
  extern void QNN_FLOAT_ENTRY(family, width)(qnn_kernels *); \
  QNN_FLOAT_ENTRY(family, width)(table)
#define DEFINE_FLOATS(width)                       \
  static void width##_floats(qnn_kernels *table) { \
    ADD_FAMILY(attention, width);                  \
    ADD_FAMILY(layers, width);                     \
    ADD_FAMILY(rows, width);                       \
  }

DEFINE_FLOATS(portable)

#if defined(__x86_64__)
#include <cpuid.h>

extern const qnn_kernels qnn_avx2, qnn_avxvnni, qnn_avx512bw, qnn_avx512vnni;
DEFINE_FLOATS(avx2)
DEFINE_FLOATS(avx512)

static int list_tuned(qnn_instruction_set *sets) {
  // __builtin_cpu_supports also asks whether the system saves the registers, but older
  // compilers do not know AVX-VNNI, which needs no registers beyond AVX2's.
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  sets[0] = (qnn_instruction_set){"avx2", &qnn_avx2, avx2_floats, avx2};
  sets[1] = (qnn_instruction_set){"avxvnni", &qnn_avxvnni, avx2_floats, avx2 && (eax & 1 << 4)};
  sets[2] = (qnn_instruction_set){"avx512bw", &qnn_avx512bw, avx512_floats, avx512};
  sets[3] = (qnn_instruction_set){"avx512vnni", &qnn_avx512vnni, avx512_floats,
                                  avx512 && __builtin_cpu_supports("avx512vnni")};
  return 4;
}
#elif defined(__AARCH64EL__)
#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, NULL, 0) == 0 && present;
}
#define HAS_DOT has_feature("hw.optional.arm.FEAT_DotProd")
#define HAS_I8MM has_feature("hw.optional.arm.FEAT_I8MM")
#elif defined(__linux__)
#include <sys/auxv.h>

// HWCAP_ASIMDDP and HWCAP2_I8MM, which the headers of older systems lack.
#define HAS_DOT (getauxval(AT_HWCAP) & 1 << 20)
#define HAS_I8MM (getauxval(AT_HWCAP2) & 1 << 13)
#else
#define HAS_DOT false
#define HAS_I8MM false
#endif

// The three tables hold only their byte tiles.
extern const qnn_kernels qnn_neon, qnn_neondot, qnn_neoni8mm, qnn_arm_common;
#define COMMON_KERNELS qnn_arm_common
DEFINE_FLOATS(neon)

static int list_tuned(qnn_instruction_set *sets) {
  sets[0] = (qnn_instruction_set){"neon", &qnn_neon, neon_floats, true};
  sets[1] = (qnn_instruction_set){"neondot", &qnn_neondot, neon_floats, HAS_DOT};
  sets[2] = (qnn_instruction_set){"neoni8mm", &qnn_neoni8mm, neon_floats, HAS_DOT && HAS_I8MM};
  return 3;
}
#else
static int list_tuned(qnn_instruction_set *sets) { return 0; }
#endif

int qnn_instruction_sets(qnn_instruction_set *sets) {
  sets[0] = (qnn_instruction_set){"portable", &qnn_portable, portable_floats, true};
  return 1 + list_tuned(sets + 1);
}

static void inherit(qnn_kernels *table, const qnn_kernels *from) {
  if (!table->gemm[QNN_WORDS].run) table->gemm[QNN_WORDS] = from->gemm[QNN_WORDS];
  if (!table->depthwise[QNN_WORDS].run) table->depthwise[QNN_WORDS] = from->depthwise[QNN_WORDS];
  for (size_t at = offsetof(qnn_kernels, winograd_input); at < sizeof *table;) {
    void (*kernel)(void);
    memcpy(&kernel, (char *)table + at, sizeof kernel);
    if (!kernel) memcpy((char *)table + at, (const char *)from + at, sizeof kernel);
    at += sizeof kernel;
  }
}

qnn_row_kernel qnn_find_row_kernel(const qnn_kernels *table, const char *name, const char **types) {
#define FIND(kernel, codes) \
  if (!strcmp(name, #kernel)) return *types = codes, table->kernel;
  QNN_ROW_KERNELS(FIND)
  return NULL;
}

void qnn_complete_kernels(qnn_kernels *complete, const qnn_instruction_set *set) {
  *complete = *set->kernels;
#ifdef COMMON_KERNELS
  inherit(complete, &COMMON_KERNELS);
#endif
  inherit(complete, &qnn_portable);
  set->add_floats(complete);
}
