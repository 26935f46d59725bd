// The tile for inputs that are mostly near their zero point, on CPUs without dot products.
//
// Bytes that sum to at most 256 cannot leave int16, whatever their int8 weights. Nor can signed
// bytes whose positive and negative sums stay within 127, whatever their uint8 weights. So the pair
// products of a span of groups add up in 16 bits. For two groups that takes 5 instructions, where
// words take 8; where eight groups are small together, it takes 4.25.
#include "x86_split.h"

#define SMALL_ROWS 4

// Add the products of two groups, times a factor. Assembly, for the same reason as `dot`.
QNN_INLINE vec span_dot(vec acc, const vec x[2], const vec w[2], const vec *factor,
                        const bool is_signed) {
  const vec *const positive = is_signed ? w : x, *const other = is_signed ? x : w;
  vec first, second;
  __asm__(
      "vpmaddubsw %5, %3, %1\n\tvpmaddubsw %6, %4, %2\n\tvpaddw %2, %1, %1\n\t"
      "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
      : "+" REGISTER(acc), "=&" REGISTER(first), "=&" REGISTER(second)
      : REGISTER(positive[0]), REGISTER(positive[1]), REGISTER(other[0]), REGISTER(other[1]),
        REGISTER "m"(*factor));
  return acc;
}

// Put in each row's slot the bias and the products of the high bits that its groups have lost.
QNN_INLINE void add_up_excesses(const qnn_gemm_args *args, const split_block *block,
                                ptrdiff_t begin, ptrdiff_t end, const int vectors,
                                const bool is_signed) {
  vec bias[GEMM_VECTORS], acc[GEMM_VECTORS] = {0};
  QNN_UNROLL for (int v = 0; v < vectors; v++) {
    bias[v] = load(args->requantization.bias + v * LANES);
    store(block->products + v * VECTOR_BYTES, bias[v]);
  }
  if (begin == end) return;
  const vec factor = V(set1_epi16)(1 << LOW_BITS);
  const split_pair *pair = block->pairs + block->rows[begin].first_excess / 2;
  const split_pair *const last = block->pairs + block->rows[end].first_excess / 2;
  for (; pair < last; pair++) {
    const vec x[2] = {broadcast_group(pair->high[0]), broadcast_group(pair->high[1])};
    const vec continues = V(set1_epi32)(pair->continues);  // a branch would be mispredicted
    const size_t weights[2] = {pair->weights[0], pair->weights[1]}, products = pair->products;
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      const uint8_t *const own = args->weights + v * VECTOR_BYTES;
      const vec w[2] = {load(own + weights[0] * vectors), load(own + weights[1] * vectors)};
      acc[v] = span_dot(acc[v] & continues, x, w, &factor, is_signed);
      store(block->products + products * vectors + v * VECTOR_BYTES, V(add_epi32)(acc[v], bias[v]));
    }
  }
}

QNN_INLINE void multiply_small(vec acc[][GEMM_VECTORS], const uint8_t *input, ptrdiff_t pitch,
                               const uint8_t *weights, const int rows, const int vectors,
                               const bool is_signed) {
  const vec ones = V(set1_epi16)(1);
  vec w[GEMM_VECTORS][2];
  QNN_UNROLL for (int i = 0; i < 2 * vectors; i++)
    w[i % vectors][i / vectors] = load(weights + i * VECTOR_BYTES);
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const vec x[2] = {broadcast_group(input + r * pitch), broadcast_group(input + r * pitch + 4)};
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = span_dot(acc[r][v], x, w[v], &ones, is_signed);
  }
}

// Start sums of 16 bits with the products of a group, or add those to them.
QNN_INLINE void multiply_group(vec sums[][GEMM_VECTORS], const uint8_t *input, ptrdiff_t pitch,
                               const uint8_t *weights, const int rows, const int vectors,
                               const bool is_signed, const bool starts) {
  vec w[GEMM_VECTORS], product;
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    w[v] = load(weights + v * VECTOR_BYTES);
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const vec x = broadcast_group(input + r * pitch);
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      const vec positive = is_signed ? w[v] : x, other = is_signed ? x : w[v];
      if (starts) {
        __asm__ volatile("vpmaddubsw %2, %1, %0"
                         : "=" REGISTER(sums[r][v])
                         : REGISTER(positive), REGISTER(other));
      } else {
        __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                         : "+" REGISTER(sums[r][v]), "=&" REGISTER(product)
                         : REGISTER(positive), REGISTER(other));
      }
    }
  }
}

// Over several spans the sums of 16 bits take the registers, and those of 32 wait in memory.
QNN_INLINE void multiply_long(vec acc[][GEMM_VECTORS], const uint8_t *input, ptrdiff_t pitch,
                              const uint8_t *weights, const int bytes, const int rows,
                              const int vectors, const bool is_signed) {
  const vec ones = V(set1_epi16)(1);
  vec waiting[SMALL_ROWS * GEMM_VECTORS];
  QNN_UNROLL for (int i = 0; i < rows * vectors; i++)
    __asm__ volatile("vmovups %1, %0" : "=m"(waiting[i]) : REGISTER(acc[i / vectors][i % vectors]));
  QNN_UNROLL for (int k = 0; k < bytes; k += 4) {
    multiply_group(acc, input + k, pitch, weights + k * vectors * LANES, rows, vectors, is_signed,
                   k == 0);
  }
  QNN_UNROLL for (int i = 0; i < rows * vectors; i++) {
    __asm__ volatile("vpmaddwd %1, %0, %0\n\tvpaddd %2, %0, %0"
                     : "+" REGISTER(acc[i / vectors][i % vectors])
                     : REGISTER "m"(ones), "m"(waiting[i]));
  }
}

// Return the even or the odd weights of a group as words.
QNN_INLINE vec widen_weights(vec bytes, const bool odd, const bool is_signed) {
  if (!is_signed) return V(srai_epi16)(odd ? bytes : V(slli_epi16)(bytes, 8), 8);
  return odd ? V(srli_epi16)(bytes, 8) : (vec)((words)bytes & 255);
}

// A few rows of words meet the same weights, widened as they are read.
QNN_INLINE void multiply_wide(vec acc[][GEMM_VECTORS], const uint8_t *input, ptrdiff_t pitch,
                              ptrdiff_t to_odd, const uint8_t *weights, const int rows,
                              const int vectors, const bool is_signed) {
  QNN_UNROLL for (int i = 0; i < 4; i++) {
    const int group = i / 2, odd = i % 2;
    vec w[GEMM_VECTORS];
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      w[v] = widen_weights(load(weights + (group * vectors + v) * VECTOR_BYTES), odd, is_signed);
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      const vec x = broadcast_group(input + odd * to_odd + r * pitch + 4 * group);
      QNN_UNROLL for (int v = 0; v < vectors; v++)
        acc[r][v] = dot(acc[r][v], x, w[v], QNN_WORDS);
    }
  }
}

// What a tile reads next.
typedef struct {
  const uint8_t *input, *weights;
  prefetcher ahead;
} small_cursor;

QNN_INLINE void pass_bytes(small_cursor *at, const int bytes, const int rows, const int vectors) {
  at->input += bytes, at->weights += bytes * vectors * LANES;
  QNN_UNROLL for (int k = 0; rows > 1 && k < bytes; k += 4)
    prefetch(&at->ahead, vectors);
}

QNN_INLINE void multiply_chunk(vec acc[][GEMM_VECTORS], small_cursor *at, const uint8_t *end,
                               uint64_t cuts, ptrdiff_t pitch, const int rows, const int vectors,
                               const bool is_signed) {
  if (!(cuts & CUT_IN_TWO) && end - at->input == CHUNK_BYTES) {
    multiply_long(acc, at->input, pitch, at->weights, CHUNK_BYTES, rows, vectors, is_signed);
    pass_bytes(at, CHUNK_BYTES, rows, vectors);
    return;
  }
  while (!(cuts & CUT_IN_FOUR) && end - at->input >= CHUNK_BYTES / 2) {
    multiply_long(acc, at->input, pitch, at->weights, CHUNK_BYTES / 2, rows, vectors, is_signed);
    pass_bytes(at, CHUNK_BYTES / 2, rows, vectors);
  }
  _Pragma("GCC unroll 1") for (; at->input != end; pass_bytes(at, QNN_SPAN_BYTES, rows, vectors))
      multiply_small(acc, at->input, pitch, at->weights, rows, vectors, is_signed);
}

QNN_INLINE void small_tile(const qnn_gemm_args *args, const split_block *block, ptrdiff_t first,
                           prefetcher *ahead, range_vectors range, const int rows,
                           const int vectors, const bool is_signed, const bool is_wide) {
  const ptrdiff_t own = args->split.first_row + first, pitch = block->pitch;
  vec acc[SMALL_ROWS][GEMM_VECTORS];
  uint64_t cuts = rows == 1 ? ALL_CUTS : 0;  // one row waits for its weights anyway
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const split_row *row = block->rows + own + r;
    cuts |= row->cuts;
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      acc[r][v] = load(block->products + ((size_t)row->slot * vectors + v) * VECTOR_BYTES);
      if (is_signed) acc[r][v] = V(add_epi32)(acc[r][v], V(set1_epi32)(row->term));
    }
  }

  small_cursor at = {block->copy + own * pitch, args->weights, *ahead};
  const uint8_t *const last = at.input + pitch;
  uint32_t zero_runs = args->zero_runs;
  do {
    const uint8_t *const end = at.input + args->run_bytes;
    if (__builtin_expect(zero_runs & 1, 0)) {
      at.input = end, at.weights += args->run_bytes * vectors * LANES;
      cuts = after_chunks(cuts, (size_t)(args->run_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES);
      continue;
    }
    do {
      if (is_wide) {
        multiply_wide(acc, at.input, pitch, block->odd - block->copy, at.weights, rows, vectors,
                      is_signed);
        pass_bytes(&at, QNN_SPAN_BYTES, rows, vectors);
        continue;
      }
      const ptrdiff_t left = end - at.input;
      const ptrdiff_t bytes = cuts == ALL_CUTS ? left : at_most(left, CHUNK_BYTES);
      multiply_chunk(acc, &at, at.input + bytes, cuts, pitch, rows, vectors, is_signed);
      cuts = after_chunks(cuts, 1);
    } while (at.input != end);
  } while (zero_runs >>= 1, at.input != last);
  *ahead = at.ahead;
  gemm_store(args, first, acc, range, rows, vectors);
}

// For many rows of words the panel is widened once, less its zero runs. Its even weights pair with
// the odd ones as in tiles.h, and `bias` receives what that asks for.
QNN_INLINE void widen_panel(const qnn_gemm_args *args, const split_block *block, vec *bias,
                            const int vectors, const bool is_signed) {
  const ptrdiff_t run_size = args->run_bytes * vectors * LANES;
  vec *target = block->widened, products[GEMM_VECTORS] = {0};
  uint32_t zero_runs = args->zero_runs;
  for (ptrdiff_t run = 0; run < args->run_count; run++, zero_runs >>= 1) {
    if (zero_runs & 1) continue;
    const uint8_t *source = args->weights + run * run_size, *const end = source + run_size;
    while (source != end) {
      QNN_UNROLL for (int v = 0; v < vectors; v++, source += VECTOR_BYTES, target += 2) {
        const vec even = widen_weights(load(source), false, is_signed);
        const vec odd = widen_weights(load(source), true, is_signed);
        target[0] = even, target[1] = odd, products[v] = dot(products[v], even, odd, QNN_WORDS);
      }
    }
  }
  QNN_UNROLL for (int v = 0; v < vectors; v++)
    bias[v] = V(sub_epi32)(load(args->requantization.bias + v * LANES), products[v]);
}

QNN_INLINE void widened_tile(const qnn_gemm_args *args, const split_block *block, ptrdiff_t first,
                             const vec *bias, prefetcher *ahead, range_vectors range,
                             const int rows, const int vectors) {
  const ptrdiff_t own = args->split.first_row + first, pitch = block->pitch;
  vec acc[SMALL_ROWS][GEMM_VECTORS];
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    QNN_UNROLL for (int v = 0; v < vectors; v++)
      acc[r][v] = V(add_epi32)(bias[v], V(set1_epi32)(block->rows[own + r].paired_term));
  }
  const uint8_t *even = block->copy + own * pitch, *odd = block->odd + own * pitch;
  const uint8_t *const last = even + pitch;
  const vec *weights = block->widened;
  uint32_t zero_runs = args->zero_runs;
  do {
    if (__builtin_expect(zero_runs & 1, 0)) {
      even += args->run_bytes, odd += args->run_bytes;
      continue;
    }
    const uint8_t *const end = zero_runs ? even + args->run_bytes : last;
    do {
      QNN_UNROLL for (int k = 0; k < QNN_SPAN_BYTES; k += 4, weights += 2 * vectors) {
        QNN_UNROLL for (int r = 0; r < rows; r++) {
          const vec x[2] = {broadcast_group(even + r * pitch + k),
                            broadcast_group(odd + r * pitch + k)};
          QNN_UNROLL for (int v = 0; v < vectors; v++)
            acc[r][v] = paired_dot(acc[r][v], x, weights + 2 * v);
        }
      }
      prefetch(ahead, vectors);
      odd += QNN_SPAN_BYTES;
    } while ((even += QNN_SPAN_BYTES) != end);
  } while (zero_runs >>= 1, even != last);
  gemm_store(args, first, acc, range, rows, vectors);
}

QNN_INLINE void widened_panel(const qnn_gemm_args *shared, const int vectors) {
  const qnn_gemm_args args = *shared;
  const split_block block = *(const split_block *)args.split.memory;
  const range_vectors range = broadcast_range(args.requantization.range);
  prefetcher ahead = plan_prefetch(&args, SMALL_ROWS, vectors);
  vec bias[GEMM_VECTORS];
  if (args.split.centre) {
    widen_panel(&args, &block, bias, vectors, true);
  } else {
    widen_panel(&args, &block, bias, vectors, false);
  }
  ahead.step *= 2;  // it prefetches once for two groups
  ptrdiff_t row = 0;
  FINISH_ROWS(row, args.rows,
              widened_tile(&args, &block, row, bias, &ahead, range, height, vectors));
}

QNN_INLINE void small_panel(const qnn_gemm_args *shared, const int vectors, const bool is_signed) {
  const qnn_gemm_args args = *shared;
  const split_block block = *(const split_block *)args.split.memory;
  const range_vectors range = broadcast_range(args.requantization.range);
  const ptrdiff_t begin = args.split.first_row;
  const ptrdiff_t small =
      at_most(args.rows, block.small_rows > begin ? block.small_rows - begin : 0);
  prefetcher ahead = plan_prefetch(&args, SMALL_ROWS, vectors);
  add_up_excesses(&args, &block, begin, begin + small, vectors, is_signed);
  ptrdiff_t row = 0;
#define SMALL_TILE(rows, is_wide) \
  small_tile(&args, &block, row, &ahead, range, rows, vectors, is_signed, is_wide)
  FINISH_ROWS(row, small, SMALL_TILE(height, false));
  FINISH_ROWS(row, args.rows, SMALL_TILE(height, true));
}

GEMM(gemm_small_unsigned, small_panel, false)
GEMM(gemm_small_signed, small_panel, true)
WIDTHS(gemm_widened, widened_panel)

static void gemm_small(const qnn_gemm_args *args) {
  const split_block *const block = (const split_block *)args->split.memory;
  const ptrdiff_t left = block->small_rows - args->split.first_row, small = left > 0 ? left : 0;
  void (*const narrow)(const qnn_gemm_args *) =
      args->split.centre ? gemm_small_signed : gemm_small_unsigned;
  if (args->rows - small < FEWEST_WIDENING_ROWS) {
    narrow(args);
    return;
  }
  qnn_gemm_args part = *args;
  part.rows = small, part.next_bytes = 0;
  if (small) narrow(&part);
  part.rows = args->rows - small, part.next_bytes = args->next_bytes;
  part.output_rows += small, part.split.first_row += small;
  gemm_widened(&part);
}
