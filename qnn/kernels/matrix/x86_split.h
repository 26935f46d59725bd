// The copy of a block's rows that the tile for small inputs reads; x86_small.h says what is small.
//
// Rows are copied less their centre, with their runs end to end. In a span that is too large, one
// group or both keep only their low bits and go on a list of excesses. If that list grows faster
// than the tile can afford, the remaining rows are copied as words instead.
// Where neighbouring spans are small together, the tile takes them as one.

#define LOW_BITS 3               // leaves at most 31 of a byte, and four of those are small
#define FEWEST_WIDENING_ROWS 12  // fewer rows of words widen their weights in every tile
#define CHUNKS_PER_DENSE_EXCESS 5
#define MOST_ROWS_ON_CREDIT 8

// Runs are taken in chunks of four spans. Two bits of a row's `cuts` say where the sums of a chunk
// must be widened, and a tile combines its rows' with an OR. Chunks that lie 32 apart share them.
enum { CHUNK_BYTES = 32, CUT_IN_TWO = 1, CUT_IN_FOUR = 2 };
#define ALL_CUTS UINT64_MAX

QNN_INLINE uint64_t after_chunks(uint64_t cuts, size_t chunks) {
  return cuts >> (2 * chunks & 63) | cuts << (-2 * chunks & 63);
}

// A row with excesses has a slot, numbered from 1, for its high bits and for their products.
typedef struct {
  uint64_t cuts;
  int32_t term;         // takes the offset of the weights out of the row's sums
  int32_t paired_term;  // of a row of words: also takes out what pairing adds
  uint32_t slot, first_excess;
} split_row;

// A row's odd one out is followed by one of slot 0, whose high bits are 0.
typedef struct {
  uint16_t group, slot;
} split_excess;

// Two excesses of a row, as every panel wants them. Offsets are for a panel of one vector.
typedef struct {
  uint8_t high[2][4];
  uint32_t weights[2], products;
  int32_t continues;  // all ones if the pair before this one is of the same row
} split_pair;

// A row of words has its even elements in `copy` and its odd ones in `odd`.
typedef struct {
  uint8_t *products, *copy, *odd, *high;
  split_row *rows;
  split_excess *excesses;
  split_pair *pairs;
  vec *widened;  // one panel
  ptrdiff_t pitch, small_rows;
} split_block;

QNN_INLINE split_block lay_out_block(const qnn_gemm_args *args) {
  split_block block = {.pitch = args->run_count * args->run_bytes};
  const ptrdiff_t bytes = (args->rows * block.pitch + 95) & -64;  // stores overrun by a vector
  block.widened = (vec *)(args->split.memory + 128);
  block.products = (uint8_t *)block.widened + 2 * block.pitch * PANEL_COLUMNS;
  block.copy = block.products + (args->rows + 1) * GEMM_VECTORS * VECTOR_BYTES;
  block.odd = block.copy + bytes;
  block.excesses = (split_excess *)(block.odd + bytes);
  block.high = block.odd + 2 * bytes;
  block.rows = (split_row *)(block.high + block.pitch + bytes);
  block.pairs = (split_pair *)(block.rows + args->rows + 1);
  return block;
}

// The copy takes 32 bytes at a time, whatever the width of the tile: runs are often short.
#define Y(operation) _mm256_##operation

// Where the next excess goes, and the excess that the first group of the next vector would be.
typedef struct {
  split_excess *end;
  uint32_t next;
  uint64_t cuts;  // of the row so far, with the present chunk lowest
} excess_list;

// Append by a table: a loop over the bits would often be mispredicted.
QNN_INLINE void append_excesses(excess_list *list, unsigned groups) {
  typedef uint32_t four __attribute__((vector_size(16)));
  static const four set_bits[16] = {{0},    {0},       {1},       {0, 1},      {2},    {0, 2},
                                    {1, 2}, {0, 1, 2}, {3},       {0, 3},      {1, 3}, {0, 1, 3},
                                    {2, 3}, {0, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}};
  QNN_UNROLL for (int first = 0; first < 8; first += 4) {
    const four excesses = set_bits[groups >> first & 15] + list->next + first;
    memcpy(list->end, &excesses, sizeof excesses);
    list->end += __builtin_popcount(groups >> first & 15);
  }
}

// What the tile's lanes of 16 bits take in, for a group and for spans of two, four and eight.
QNN_INLINE void sum_spans(__m256i sums[4], __m256i bytes, const bool is_signed) {
  if (is_signed)
    bytes |= Y(cmpgt_epi8)(Y(setzero_si256)(), bytes);  // beyond int8, so over any limit
  sums[0] = Y(maddubs_epi16)(bytes, Y(set1_epi8)(1));
  sums[1] = Y(add_epi16)(sums[0], Y(shuffle_epi32)(sums[0], _MM_SHUFFLE(2, 3, 0, 1)));
  sums[2] = Y(add_epi16)(sums[1], Y(shuffle_epi32)(sums[1], _MM_SHUFFLE(1, 0, 3, 2)));
  sums[3] = Y(add_epi16)(sums[2], Y(permute2x128_si256)(sums[2], sums[2], 1));
}

// Return the small part of `x - centre`, and list the rest.
QNN_INLINE __m256i take_excesses(excess_list *list, uint8_t *high, __m256i x, __m256i centre,
                                 __m256i limit, const bool is_signed) {
  const int16_t low_limit = (1 << LOW_BITS) - 1;
  const __m256i low = Y(set1_epi8)(low_limit);
  __m256i sums[4], negative[4];
  sum_spans(sums, is_signed ? Y(subs_epu8)(x, centre) : x, is_signed);
  if (is_signed) {
    sum_spans(negative, Y(subs_epu8)(centre, x), true);
    QNN_UNROLL for (int i = 0; i < 4; i++)
      sums[i] = Y(max_epi16)(sums[i], negative[i]);
  }
  const __m256i large = Y(cmpgt_epi16)(sums[1], limit);
  if (list->cuts != ALL_CUTS && !Y(movemask_epi8)(large)) {
    list->cuts |= CUT_IN_TWO * (Y(movemask_epi8)(Y(cmpgt_epi16)(sums[3], limit)) != 0);
    list->cuts |= CUT_IN_FOUR * (Y(movemask_epi8)(Y(cmpgt_epi16)(sums[2], limit)) != 0);
    return Y(sub_epi8)(x, centre);
  }
  list->cuts |= CUT_IN_TWO | CUT_IN_FOUR;

  // A group may stay whole if it fits beside the other one's low bits. The second has first choice.
  const __m256i tall = Y(cmpgt_epi16)(Y(add_epi16)(sums[0], Y(set1_epi16)(2 * low_limit)), limit);
  const __m256i fits = Y(cmpeq_epi32)(tall, Y(setzero_si256)());
  const __m256i whole = (large == 0) | (fits & ~Y(srli_epi64)(fits, 32));
  append_excesses(list, 255 ^ Y(movemask_ps)((__m256)whole));
  Y(storeu_si256)((__m256i *)high, Y(sub_epi8)(Y(srli_epi16)(x & ~low, LOW_BITS),
                                               Y(srli_epi16)(centre & ~low, LOW_BITS)));
  return Y(sub_epi8)(x & (whole | low), centre & (whole | low));
}

QNN_INLINE uint32_t add_lanes(__m256i v) {
  __m128i sum = _mm_add_epi32(Y(castsi256_si128)(v), Y(extracti128_si256)(v, 1));
  sum = _mm_add_epi32(sum, _mm_unpackhi_epi64(sum, sum));
  return (uint32_t)_mm_cvtsi128_si32(sum) + _mm_extract_epi32(sum, 1);
}

// Copy a row as small bytes, or as words if there is no list.
QNN_INLINE void copy_row(const qnn_gemm_args *args, const split_block *block, ptrdiff_t row,
                         excess_list *list, uint8_t *high, __m256i last_bytes,
                         const bool is_signed) {
  const __m256i zero = Y(setzero_si256)();
  const qnn_split *const split = &args->split;
  const uint8_t own_centre =
      split->centres ? split->centres[row * split->centre_step] : split->centre;
  const __m256i centre = is_signed ? Y(set1_epi8)(own_centre) : zero;
  const __m256i limit = Y(set1_epi16)(split->limit);
  const __m256i word_centre = Y(srli_epi16)(centre, 8);
  const ptrdiff_t last = (args->run_bytes - 1) & -32;
  uint8_t *const copy = block->copy + row * block->pitch, *odd = block->odd + row * block->pitch;
  const uint32_t first_excess = list ? list->next : 0;
  __m256i total = zero, products = zero;
  for (ptrdiff_t run = 0, at = 0; run < args->run_count; run++, at += args->run_bytes) {
    const uint8_t *input = args->input + args->input_rows[row] + args->run_offsets[run];
    for (ptrdiff_t k = 0; k <= last; k += 32) {
      __m256i x = Y(loadu_si256)((const __m256i *)(input + k));
      if (k == last) x = (x & last_bytes) | (centre & ~last_bytes);
      if (is_signed) total += Y(sad_epu8)(x, zero);
      if (list) {
        list->next = first_excess + (size_t)(at + k) / 4;
        x = take_excesses(list, high + at + k, x, centre, limit, is_signed);
        list->cuts = after_chunks(list->cuts, 1);
      } else {
        const __m256i odd_words = Y(sub_epi16)(Y(srli_epi16)(x, 8), word_centre);
        Y(storeu_si256)((__m256i *)(odd + at + k), odd_words);
        x = Y(sub_epi16)(x & Y(set1_epi16)(255), word_centre);
        products = Y(add_epi32)(products, Y(madd_epi16)(x, odd_words));
      }
      Y(storeu_si256)((__m256i *)(copy + at + k), x);
    }
  }
  const ptrdiff_t chunks = args->run_count * (last / CHUNK_BYTES + 1);
  const uint32_t sum = is_signed ? add_lanes(total) - chunks * CHUNK_BYTES * own_centre : 0;
  split_row *const own = block->rows + row;
  own->term = -sum * split->weight_offset;
  if (list) {
    own->cuts = after_chunks(list->cuts, -chunks);
  } else {
    own->paired_term = own->term - add_lanes(products);
  }
}

QNN_INLINE void pair_excesses(const split_block *block, ptrdiff_t count) {
  split_pair *pair = block->pairs;
  for (size_t first = 0, previous = 0; first < (size_t)count; first += 2, pair++) {
    const split_excess two[2] = {block->excesses[first], block->excesses[first + 1]};
    QNN_UNROLL for (int i = 0; i < 2; i++) {
      memcpy(pair->high[i], block->high + two[i].slot * block->pitch + 4 * two[i].group, 4);
      pair->weights[i] = two[i].group * VECTOR_BYTES;
    }
    pair->products = two[0].slot * VECTOR_BYTES, pair->continues = -(two[0].slot == previous);
    previous = two[0].slot;
  }
}

// Return, in sixteenths, how many excesses make a span cost as much as on words. Listing one costs
// about as much as multiplying it by six vectors of columns.
QNN_INLINE ptrdiff_t affordable_excesses(const qnn_gemm_args *args) {
  return (args->rows < FEWEST_WIDENING_ROWS ? 13 : 8) * args->columns / (args->columns + 6 * LANES);
}

QNN_INLINE void split_rows(const qnn_gemm_args *shared, const bool is_signed) {
  const qnn_gemm_args args = *shared;
  split_block block = lay_out_block(&args);
  const __m256i index = {0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110,
                         0x1f1e1d1c1b1a1918};
  const __m256i last_bytes =
      Y(cmpgt_epi8)(Y(set1_epi8)((args.split.run_bytes - 1) % 32 + 1), index);
  const ptrdiff_t allowance = affordable_excesses(&args) * block.pitch / QNN_SPAN_BYTES;
  ptrdiff_t row = 0, count = 0, budget = allowance * at_most(args.rows / 8, MOST_ROWS_ON_CREDIT);
  memset(block.high, 0, 4);
  for (uint32_t slot = 1; row < args.rows; row++) {
    // Among many excesses, a branch for each chunk would cost more than it can save.
    const bool is_dense = count * CHUNKS_PER_DENSE_EXCESS * CHUNK_BYTES > row * block.pitch;
    excess_list list = {block.excesses + count, slot << 16, is_dense ? ALL_CUTS : 0};
    copy_row(&args, &block, row, &list, block.high + slot * block.pitch, last_bytes, is_signed);
    *list.end = (split_excess){0};
    const ptrdiff_t end = (list.end - block.excesses + 1) & -2;
    if (16 * end > (budget += allowance)) break;
    block.rows[row].first_excess = count, block.rows[row].slot = slot & -(end > count);
    slot += end > count, count = end;
  }
  block.small_rows = row, block.rows[row].first_excess = count;
  for (; row < args.rows; row++) {
    copy_row(&args, &block, row, NULL, NULL, last_bytes, is_signed);
    block.rows[row].slot = 0;
  }
  pair_excesses(&block, count);
  memcpy(args.split.memory, &block, sizeof block);
}

static void split_inputs(const qnn_gemm_args *args) {
  args->split.centre ? split_rows(args, true) : split_rows(args, false);
}
