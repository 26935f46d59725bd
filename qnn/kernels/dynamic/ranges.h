// Raise a word that threads share. Most calls only read it, so they keep its cache line shared.
static inline void qnn_raise_to(uint32_t *word, uint32_t value) {
  uint32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(word, &seen, value, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

// Add to a count that threads share. Who finds it complete also sees what the others wrote before.
static inline uint32_t qnn_count_up(uint32_t *count, uint32_t more) {
  return __atomic_add_fetch(count, more, __ATOMIC_ACQ_REL);
}
