// Reductions of a row of int64, and running sums. They build on rows/integers.h.

#define REDUCTION(name, type, start, next)  \
  PLAIN_KERNEL(name) {                      \
    type total = start;                     \
    for (ptrdiff_t i = 0; i < count; i++) { \
      const type x = ITEM(type, a, i);      \
      total = next;                         \
    }                                       \
    memcpy(output, &total, sizeof total);   \
  }

REDUCTION(sum_int64, uint64_t, 0, total + x)
REDUCTION(highest_int64, int64_t, INT64_MIN, x > total ? x : total)
REDUCTION(lowest_int64, int64_t, INT64_MAX, x < total ? x : total)
REDUCTION(arg_max_int64, int64_t, 0, x > ITEM(int64_t, a, total) ? i : total)

PLAIN_KERNEL(running_sum_int64) {
  uint64_t total = 0;
  for (ptrdiff_t i = 0; i < count; i++) {
    total += ITEM(uint64_t, a, i);
    memcpy(output + 8 * i, &total, 8);
  }
}

PLAIN_KERNEL(running_sum_float32) {
  float total = 0;
  for (ptrdiff_t i = 0; i < count; i++) {
    total += ITEM(float, a, i);
    const int32_t bits = total == total ? (float_bits){total}.bits : 0x7fc00000;
    memcpy(output + 4 * i, &bits, 4);
  }
}
