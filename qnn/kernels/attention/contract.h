// The contract of the attention kernel; isa/floats.h has the rules for all float kernels.
//
// Lanes are queries, so every sum runs over its terms in order and nothing crosses lanes. A key
// whose weight is exactly 0 then changes no byte, wherever it stands.
#ifndef QNN_ATTENTION_H
#define QNN_ATTENTION_H

#include "../isa/tiles.h"

// Rows of `size` floats, `pitch` floats apart.
typedef struct {
  float *rows;
  ptrdiff_t size, pitch;
  float largest;  // of all magnitudes; not finite if any of them is not
} qnn_head;

// Up to `width` queries of one head. `queries`, `scores` and `result` are transposed: a row of
// `width` floats for each feature or key.
typedef struct {
  qnn_head keys, values;
  ptrdiff_t key_count, query_count;
  const float *queries;  // zero in the lanes beyond `query_count`
  float *scores, *result;
  bool has_pair_mask;       // `scores` then comes filled with it
  const uint8_t *key_mask;  // a float for each key, or NULL
  bool is_causal;
  ptrdiff_t first_query;  // its position, for a causal mask
} qnn_attention_args;

typedef struct {
  // Fill a head with `count` rows of the input times `scale`. Its pitch holds whole vectors.
  void (*pack)(qnn_head *, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count, float scale);
  void (*attend)(const qnn_attention_args *);
  ptrdiff_t width;
} qnn_attention_kernel;

#endif
