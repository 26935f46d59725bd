// The tile for inputs that are mostly near their zero point, on CPUs without dot products.
//
// Four bytes that sum to at most 256 cannot leave int16, whatever their int8 weights. Nor can four
// signed bytes whose positive and negative sums stay within 127, whatever their uint8 weights. So
// the pair products of a small span's two groups add up in 16 bits: 5 instructions, where words
// take 8.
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

// Rows of words meet the same weights, widened as they are read.
QNN_INLINE void multiply_wide(vec acc[][GEMM_VECTORS], const uint8_t *input, ptrdiff_t pitch,
                              ptrdiff_t to_odd, const uint8_t *weights, const int rows,
                              const int vectors, const bool is_signed) {
  QNN_UNROLL for (int i = 0; i < 4; i++) {
    const int group = i / 2, odd = i % 2;
    vec w[GEMM_VECTORS];
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      const vec bytes = load(weights + (group * vectors + v) * VECTOR_BYTES);
      if (is_signed) {
        w[v] = bytes & V(set1_epi16)(255);
        if (odd) w[v] = V(srli_epi16)(bytes, 8);
      } else {
        w[v] = V(srai_epi16)(odd ? bytes : V(slli_epi16)(bytes, 8), 8);
      }
    }
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      const vec x = broadcast_group(input + odd * to_odd + r * pitch + 4 * group);
      QNN_UNROLL for (int v = 0; v < vectors; v++)
        acc[r][v] = dot(acc[r][v], x, w[v], QNN_WORDS);
    }
  }
}

QNN_INLINE void small_tile(const qnn_gemm_args *args, const split_block *block, ptrdiff_t first,
                           prefetcher *ahead, range_vectors range, const int rows,
                           const int vectors, const bool is_signed, const bool is_wide) {
  const ptrdiff_t own = args->split.first_row + first, pitch = block->pitch;
  vec acc[SMALL_ROWS][GEMM_VECTORS];
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    const split_row *row = block->rows + own + r;
    QNN_UNROLL for (int v = 0; v < vectors; v++) {
      acc[r][v] = load(block->products + ((size_t)row->slot * vectors + v) * VECTOR_BYTES);
      if (is_signed) acc[r][v] = V(add_epi32)(acc[r][v], V(set1_epi32)(row->term));
    }
  }

  const uint8_t *input = block->copy + own * pitch, *const last = input + pitch;
  const uint8_t *weights = args->weights;
  uint32_t zero_runs = args->zero_runs;
  do {
    if (__builtin_expect(zero_runs & 1, 0)) {
      input += args->run_bytes, weights += args->run_bytes * vectors * LANES;
      continue;
    }
    const uint8_t *const end = zero_runs ? input + args->run_bytes : last;
    do {
      if (is_wide) {
        multiply_wide(acc, input, pitch, block->odd - block->copy, weights, rows, vectors,
                      is_signed);
      } else {
        multiply_small(acc, input, pitch, weights, rows, vectors, is_signed);
      }
      weights += 2 * vectors * VECTOR_BYTES;
      if (rows > 1) prefetch(ahead, vectors), prefetch(ahead, vectors);
    } while ((input += QNN_SPAN_BYTES) != end);
  } while (zero_runs >>= 1, input != last);
  gemm_store(args, first, acc, range, rows, vectors);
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

static void gemm_small(const qnn_gemm_args *args) {
  (args->split.centre ? gemm_small_signed : gemm_small_unsigned)(args);
}
