// Reductions of a row of int64, running sums and selection. They build on rows/integers.h.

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

// Put `key` in place of the least of a heap.
static void replace_least(int64_t *heap, ptrdiff_t size, int64_t key) {
  ptrdiff_t at = 0;
  for (ptrdiff_t child = 1; child < size; at = child, child = 2 * at + 1) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (key <= heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

// An int32 in the order of the floats, with both zeros equal and NaN below all.
QNN_INLINE int32_t rank_of(float x) {
  const int32_t bits = (float_bits){x}.bits;
  return x != x ? INT32_MIN : bits < 0 ? -(bits & INT32_MAX) : bits;
}

// The indices of the highest elements, the highest first. A key holds an element's rank above the
// complement of its index, so of equal elements the earlier wins. The output serves as the heap.
QNN_INLINE void select_top(int64_t *heap, const uint8_t *a, ptrdiff_t count, ptrdiff_t kept,
                           const bool of_floats) {
  for (ptrdiff_t i = 0; i < kept; i++) heap[i] = INT64_MIN;
  for (ptrdiff_t i = 0; i < count; i++) {
    const int64_t rank = of_floats ? rank_of(ITEM(float, a, i)) : ITEM(int32_t, a, i);
    const int64_t key = rank * (1ll << 32) + (uint32_t)~i;
    if (key > heap[0]) replace_least(heap, kept, key);
  }
  while (kept--) {
    const uint32_t index = ~heap[0];
    replace_least(heap, kept, heap[kept]);
    heap[kept] = index;
  }
}

PLAIN_KERNEL(top_int32) {
  select_top((int64_t *)output, a, count, ((const qnn_row_details *)parameters)->kept, false);
}

PLAIN_KERNEL(top_float32) {
  select_top((int64_t *)output, a, count, ((const qnn_row_details *)parameters)->kept, true);
}
