# Steps that need a whole row before they can finish any of it. Each nest is one loop over rows.

SPARE_BYTES = QNN_SPARE_BYTES

cdef enum:
    # From this length on, dividing each of 256 powers costs less than dividing each element.
    LONG_ROW = 129
    # Short rows are gathered several at a time: a vector load right after scalar stores stalls.
    GATHERED_ROWS = 8


cdef class ArgMaxStep(LoopStep):
    cdef ptrdiff_t length

    def __init__(self, isa, length):
        self.set(&self.length, length)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        self.kernels.arg_max(
            <int64_t*>self.operand_at(context, at, 0), self.operand_at(context, at, 1), count,
            self.length)
        self.finish(context, at.offsets[0], 8 * count)


cdef class SoftmaxStep(LoopStep):
    """`powers` holds the exponentials from 255 steps below a row's maximum up to that maximum.

    `counts` holds them in fixed point, so that their sum does not depend on its order. Without a
    scale the output is float32.
    """

    cdef const float* powers
    cdef const int64_t* counts
    cdef ptrdiff_t length
    cdef qnn_affine affine

    def __init__(self, isa, length, powers, counts, scale, zero_point):
        self.powers = <float*>self.keep(powers, np.float32)
        self.table(&self.counts, counts, np.int64)
        self.set(&self.length, length)
        self.types, self.affine = "BB" if scale else "fB", qnn_affine(scale or 0, zero_point, 0)

    cdef inline const float* measure(self, const uint8_t* input, float* total) noexcept nogil:
        """Write the sum of a row's powers, and return the powers of the bytes up to its maximum."""
        cdef ptrdiff_t index
        cdef uint8_t highest = 0
        cdef int64_t fixed_total = 0
        for index in range(self.length):
            highest = max(highest, input[index])
        cdef const int64_t* counts = self.counts + (255 - highest)
        for index in range(self.length):
            fixed_total += counts[input[index]]
        total[0] = <float>fixed_total / <float>self.counts[255]
        return self.powers + (255 - highest)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        cdef ptrdiff_t length = self.length, done = 0, rows = 1
        while done < count:
            if not self.affine.scale:
                self.row_of_floats(output + 4 * done * length, input + done * length)
            elif length >= LONG_ROW:
                self.long_row(output + done * length, input + done * length)
            else:
                rows = min(GATHERED_ROWS, count - done)
                self.short_rows(output + done * length, input + done * length, rows)
            done += rows
        self.finish(context, at.offsets[0], count * length)

    cdef void row_of_floats(self, uint8_t* output, const uint8_t* input) noexcept nogil:
        cdef float total, real
        cdef const float* powers = self.measure(input, &total)
        cdef ptrdiff_t index
        for index in range(self.length):
            real = powers[input[index]] / total
            memcpy(output + 4 * index, &real, 4)

    cdef void long_row(self, uint8_t* output, const uint8_t* input) noexcept nogil:
        cdef qnn_affine affine = self.affine
        cdef const float* powers = self.measure(input, &affine.scale)
        cdef uint8_t table[256]
        affine.scale *= self.affine.scale
        self.kernels.quantize(table, <uint8_t*>powers, NULL, self.powers + 256 - powers, &affine)
        self.kernels.lookup(output, input, NULL, self.length, table)

    cdef void short_rows(self, uint8_t* output, const uint8_t* input,
                         ptrdiff_t rows) noexcept nogil:
        cdef float gathered[GATHERED_ROWS][LONG_ROW]
        cdef float totals[GATHERED_ROWS]
        cdef qnn_affine affine = self.affine
        cdef const float* powers
        cdef ptrdiff_t length = self.length, row, index
        for row in range(rows):
            powers = self.measure(input + row * length, &totals[row])
            for index in range(length):
                gathered[row][index] = powers[input[row * length + index]]
        for row in range(rows):
            affine.scale = totals[row] * self.affine.scale
            self.kernels.quantize(
                output + row * length, <uint8_t*>gathered[row], NULL, length, &affine)
