// Byte transposition in 16-byte vectors, which the compiler maps to any instruction set.

typedef uint8_t bytes16 __attribute__((vector_size(16)));

// Zipping row i with row i + rows / 2, log2(rows) times over, transposes `rows` x 16 bytes.
QNN_INLINE void zip_rows(bytes16 *v, const int rows) {
  QNN_UNROLL for (int round = 0; round < __builtin_ctz(rows); round++) {
    bytes16 zipped[16];
    QNN_UNROLL for (int i = 0; i < rows / 2; i++) {
      const bytes16 a = v[i], b = v[i + rows / 2];
      zipped[2 * i] = (bytes16){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                                a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
      zipped[2 * i + 1] = (bytes16){a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                                    a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
    }
    QNN_UNROLL for (int i = 0; i < rows; i++)
      v[i] = zipped[i];
  }
}

// Where `size` is no multiple of the block, the last block moves back and overlaps the one before.
QNN_INLINE ptrdiff_t block_start(ptrdiff_t start, ptrdiff_t block, ptrdiff_t size) {
  return start + block <= size ? start : size - block;
}

QNN_INLINE void transpose_blocks(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                                 ptrdiff_t input_stride, ptrdiff_t rows, ptrdiff_t columns) {
  for (ptrdiff_t next_column = 0; next_column < columns; next_column += 16) {
    for (ptrdiff_t next_row = 0; next_row < rows; next_row += 16) {
      const ptrdiff_t row = block_start(next_row, 16, rows);
      const ptrdiff_t column = block_start(next_column, 16, columns);
      bytes16 v[16];
      QNN_UNROLL for (int i = 0; i < 16; i++) {
        memcpy(&v[i], input + (row + i) * input_stride + column, 16);
      }
      zip_rows(v, 16);
      QNN_UNROLL for (int i = 0; i < 16; i++) {
        memcpy(output + (column + i) * output_stride + row, &v[i], 16);
      }
    }
  }
}

// With a constant count of planes the compiler vectorizes this loop.
QNN_INLINE void interleave_planes(uint8_t *restrict output, const uint8_t *restrict input,
                                  ptrdiff_t input_stride, const int planes, ptrdiff_t columns) {
  for (ptrdiff_t next = 0; next < columns; next += 16) {
    const ptrdiff_t start = block_start(next, 16, columns);
    const uint8_t *source = input + start;
    uint8_t *target = output + start * planes;
    _Pragma("GCC unroll 1") for (int column = 0; column < 16; column++) {
      QNN_UNROLL for (int plane = 0; plane < planes; plane++) {
        target[column * planes + plane] = source[plane * input_stride + column];
      }
    }
  }
}

static void transpose(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                      ptrdiff_t input_stride, ptrdiff_t rows, ptrdiff_t columns) {
  if (columns >= 16) {
    if (rows >= 16) {
      transpose_blocks(output, output_stride, input, input_stride, rows, columns);
      return;
    }
    switch (output_stride == rows ? rows : 0) {
      case 2: interleave_planes(output, input, input_stride, 2, columns); return;
      case 3: interleave_planes(output, input, input_stride, 3, columns); return;
      case 4: interleave_planes(output, input, input_stride, 4, columns); return;
    }
  }
  for (ptrdiff_t column = 0; column < columns; column++) {
    for (ptrdiff_t row = 0; row < rows; row++) {
      output[column * output_stride + row] = input[row * input_stride + column];
    }
  }
}
