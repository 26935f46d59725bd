// Attention for one strip of queries: all its scores, then weights and values by blocks of keys.

#define STRIP_VECTORS (FLOAT_REGISTERS / 8)
#define STRIP_WIDTH (STRIP_VECTORS * FLOAT_LANES)
#define BLOCK_KEYS 64  // their weights and values stay in the first cache
// Two pipes with a latency of four cycles need eight sums, so narrower tiles are taller.
#ifdef FLOATS_portable
#define TILE_ROWS(vectors) 1
#else
#define TILE_ROWS(vectors) ((vectors) == STRIP_VECTORS ? 6 : 8)
#endif

typedef floats strip_row[STRIP_VECTORS];
typedef strip_row tile[8];
#define EACH_VECTOR QNN_UNROLL for (int v = 0; v < vectors; v++)
#define EACH_SUM                            \
  QNN_UNROLL for (int r = 0; r < rows; r++) \
  EACH_VECTOR

// Run a statement for tiles of a constant number of `rows`, from `row` on, that cover a range.
#define TILES_OF(height, end, ...) \
  for (const int rows = height; row + rows <= (end); row += rows) __VA_ARGS__;
#define FOR_EACH_TILE(begin, end, ...)                        \
  {                                                           \
    ptrdiff_t row = begin;                                    \
    TILES_OF(TILE_ROWS(vectors), end, __VA_ARGS__)            \
    if (TILE_ROWS(vectors) > 4) TILES_OF(4, end, __VA_ARGS__) \
    if (TILE_ROWS(vectors) > 2) TILES_OF(2, end, __VA_ARGS__) \
    if (TILE_ROWS(vectors) > 1) TILES_OF(1, end, __VA_ARGS__) \
  }

// As integers, magnitudes keep their order and NaN is above them all.
QNN_INLINE floats larger_size(floats a, floats b) {
  return choose(is_less_int((ints)a, (ints)b), b, a);
}

static inline floats larger(floats a, floats b) { return greater(a, b); }

QNN_INLINE float fold_lanes(floats x, floats (*const combine)(floats, floats)) {
  float_group group;
  QNN_UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
    group[v] = x;
  return fold_group(group, combine);
}

static void pack_head(qnn_head *head, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count,
                      float scale) {
  const qnn_head h = *head;
  floats largest = {0};
  for (float *row = h.rows; count > 0; count--, row += h.pitch, input += stride) {
    floats own = {0};
    FOR_EACH_VECTOR(h.size, FLOAT_LANES, {
      const floats x = load_some(input + 4 * i, n) * scale;
      store_floats(row + i, x);
      own = larger_size(own, magnitude(x));
    })
    largest = larger_size(largest, own);
  }
  head->largest = fold_lanes(largest, larger_size);
}

// The keys that can have any weight, and whether `scores` holds a mask for them.
typedef struct {
  ptrdiff_t begin, end;
  bool is_masked;
} key_range;

// How far a key's mask must lie below another's for its weight to be 0, whatever their scores are.
// It is NaN if a value is not finite, since 0 times that value is not 0.
static float hiding_depth(const qnn_attention_args *a, int vectors) {
  const strip_row *queries = (const strip_row *)a->queries;
  floats largest = {0};
  for (int v = 0; v < vectors; v++) {
    floats sum = {0};
    for (ptrdiff_t i = 0; i < a->keys.size; i++) sum += magnitude(queries[i][v]);
    largest = larger_size(largest, magnitude(sum));
  }
  return 2.5f * fold_lanes(largest, larger_size) * a->keys.largest + 100 + 0 * a->values.largest;
}

// The mask at or below which a key is hidden. The last term covers the rounding of score + mask.
QNN_INLINE floats hidden_from(floats highest, float depth) {
  return highest - (depth + magnitude(highest) * 0x1p-20f);
}

// For a mask that is the same for all queries. Padding usually leaves no mask within the range.
static key_range trim_keys(const uint8_t *mask, ptrdiff_t count, float depth) {
  floats highest = splat(-INFINITE);
  FOR_EACH_VECTOR(count, FLOAT_LANES, {
    highest = choose(first_lanes(n), greater(load_some(mask + 4 * i, n), highest), highest);
  })
  const float limit = hidden_from(splat(fold_lanes(highest, larger)), depth)[0];
  key_range keys = {0, count};
  while (keys.end > 0 && load_splat(mask + 4 * (keys.end - 1))[0] <= limit) keys.end--;
  while (keys.begin < keys.end && load_splat(mask + 4 * keys.begin)[0] <= limit) keys.begin++;
  FOR_EACH_VECTOR(keys.end - keys.begin, FLOAT_LANES, {
    keys.is_masked |= any_lane(~is_equal(load_some(mask + 4 * (keys.begin + i), n), splat(0)));
  })
  return keys;
}

QNN_INLINE bool is_hidden(const strip_row mask, const strip_row limits, int vectors) {
  lane_mask seen = {0};
  for (int v = 0; v < vectors; v++) seen |= ~is_at_most(mask[v], limits[v]);
  return !any_lane(seen);
}

// Leave the sum of all masks in `scores`, unless there is none for the keys that count.
static key_range apply_masks(const qnn_attention_args *a, int vectors) {
  key_range keys = {0, a->key_count};
  const bool by_query = a->has_pair_mask || a->is_causal;
  if (!by_query && !a->key_mask) return keys;
  const float depth = hiding_depth(a, vectors);
  if (!by_query && !(keys = trim_keys(a->key_mask, keys.end, depth)).is_masked) return keys;

  strip_row *const masks = (strip_row *)a->scores, limits;
  for (int v = 0; v < vectors; v++) {
    const ints query = lane_numbers() + v * FLOAT_LANES;
    const ints last = a->is_causal ? query + (int32_t)a->first_query : splat_int(INT32_MAX);
    const lane_mask is_idle = ~is_less_int(query, splat_int(a->query_count));
    floats highest = splat(-INFINITE);
    for (ptrdiff_t key = keys.begin; key < keys.end; key++) {
      floats mask = a->has_pair_mask ? masks[key][v] : splat(0);
      if (a->key_mask) mask += load_splat(a->key_mask + 4 * key);
      masks[key][v] = choose(is_idle | is_less_int(last, splat_int(key)), splat(-INFINITE), mask);
      highest = greater(masks[key][v], highest);
    }
    limits[v] = hidden_from(highest, depth);
  }
  while (keys.end > keys.begin && is_hidden(masks[keys.end - 1], limits, vectors)) keys.end--;
  while (keys.begin < keys.end && is_hidden(masks[keys.begin], limits, vectors)) keys.begin++;
  keys.is_masked = true;
  return keys;
}

// sums[r] += factors[r * row_step + i * step] * strip[i], for each i below `depth` in turn.
QNN_INLINE void multiply_tile(tile sums, const float *factors, ptrdiff_t row_step, ptrdiff_t step,
                              const strip_row *strip, ptrdiff_t depth, const int rows,
                              const int vectors) {
  for (const strip_row *const end = strip + depth; strip != end; strip++, factors += step) {
    strip_row x;
    EACH_VECTOR x[v] = (*strip)[v];
    EACH_SUM sums[r][v] = fused(splat(factors[r * row_step]), x[v], sums[r][v]);
  }
}

QNN_INLINE void find_scores(const qnn_attention_args *a, key_range keys, strip_row peaks,
                            const int vectors) {
  const qnn_head head = a->keys;
  const strip_row *const queries = (const strip_row *)a->queries;
  strip_row *const scores = (strip_row *)a->scores;
  FOR_EACH_TILE(keys.begin, keys.end, {
    tile sums;
    EACH_SUM sums[r][v] = splat(0);
    multiply_tile(sums, head.rows + row * head.pitch, head.pitch, 1, queries, head.size, rows,
                  vectors);
    if (keys.is_masked) {
      EACH_SUM {  // minus infinity hides even a NaN
        const floats mask = scores[row + r][v];
        sums[r][v] = choose(is_equal(mask, splat(-INFINITE)), mask, sums[r][v] + mask);
      }
    }
    EACH_SUM scores[row + r][v] = sums[r][v];
    EACH_SUM sums[0][v] = r ? greater(sums[r][v], sums[0][v]) : sums[0][v];
    EACH_VECTOR peaks[v] = greater(sums[0][v], peaks[v]);
  })
}

QNN_INLINE void add_values(const qnn_attention_args *a, ptrdiff_t first, ptrdiff_t count,
                           const floats *restrict peaks, floats *restrict totals,
                           const int vectors) {
  const qnn_head head = a->values;
  strip_row *const weights = (strip_row *)a->scores + first, *const result = (strip_row *)a->result;
  for (ptrdiff_t key = 0; key < count; key++)
    EACH_VECTOR totals[v] += weights[key][v] = exp_of_bounded(weights[key][v] - peaks[v]);
  FOR_EACH_TILE(0, head.size, {
    tile sums;
    EACH_SUM sums[r][v] = result[row + r][v];
    multiply_tile(sums, head.rows + first * head.pitch + row, 1, head.pitch, weights, count, rows,
                  vectors);
    EACH_SUM result[row + r][v] = sums[r][v];
  })
}

// Each width is a function: inlined, the inner loops would lose registers to those around them.
#define DEFINE_WIDTH(n)                                                                       \
  static void find_scores_##n(const qnn_attention_args *a, key_range keys, strip_row peaks) { \
    if (n <= STRIP_VECTORS) find_scores(a, keys, peaks, n);                                   \
  }                                                                                           \
  static void add_values_##n(const qnn_attention_args *a, ptrdiff_t first, ptrdiff_t count,   \
                             const strip_row peaks, strip_row totals) {                       \
    if (n <= STRIP_VECTORS) add_values(a, first, count, peaks, totals, n);                    \
  }
DEFINE_WIDTH(1)
DEFINE_WIDTH(2)
DEFINE_WIDTH(3)
DEFINE_WIDTH(4)
#define EACH_WIDTH(name) \
  (__typeof__(&name##_1) const[]) { name##_1, name##_2, name##_3, name##_4 }

static void attend(const qnn_attention_args *a) {
  const int vectors = (a->query_count - 1) / FLOAT_LANES + 1;
  const key_range keys = apply_masks(a, vectors);
  strip_row *const result = (strip_row *)a->result;
  strip_row peaks, totals = {0};
  // Not minus infinity, so that a query that sees no key gets weights of 0 and no NaN.
  for (int v = 0; v < vectors; v++) peaks[v] = splat(-__FLT_MAX__);
  EACH_WIDTH(find_scores)[vectors - 1](a, keys, peaks);

  memset(result, 0, a->values.size * sizeof *result);
  for (ptrdiff_t first = keys.begin; first < keys.end; first += BLOCK_KEYS) {
    const ptrdiff_t count = at_most(keys.end - first, BLOCK_KEYS);
    EACH_WIDTH(add_values)[vectors - 1](a, first, count, peaks, totals);
  }
  for (int v = 0; v < vectors; v++) {
    const floats share = 1 / greater(splat(1), totals[v]);  // the peak's own weight is 1
    // Adding 0 drops the sign of a zero, which a skipped key might have changed.
    for (ptrdiff_t i = 0; i < a->values.size; i++)
      result[i][v] = canonical(result[i][v] * share + 0);
  }
}
