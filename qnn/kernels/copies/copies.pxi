# Steps that move bytes without changing them.

cdef inline void pick_items(uint8_t* output, const uint8_t* input, ptrdiff_t stride,
                            ptrdiff_t count, ptrdiff_t size) noexcept nogil:
    """A constant size makes each item one move. With a constant stride too, compilers vectorize."""
    cdef ptrdiff_t index
    for index in range(count):
        memcpy(output + index * size, input + index * stride, size)


cdef class CopyStep(LoopStep):
    """Copy a run of bytes at each point of the nest."""

    cdef ptrdiff_t run_bytes

    def __init__(self, isa, run_bytes):
        self.set(&self.run_bytes, run_bytes)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        if strides[0] == strides[1] == self.run_bytes:
            memcpy(output, input, count * self.run_bytes)
        elif strides[0] == self.run_bytes == 4 and strides[1] == 8:  # as in a space-to-depth stem
            pick_items(output, input, 8, count, 4)
        elif strides[0] == self.run_bytes == 1 and strides[1] == 2:
            pick_items(output, input, 2, count, 1)
        elif strides[0] == self.run_bytes == 4:
            pick_items(output, input, strides[1], count, 4)
        else:
            self.kernels.copy_runs(output, strides[0], input, strides[1], count, self.run_bytes)


cdef class TransposeStep(LoopStep):
    """The input is contiguous along the innermost loop, the output along a further axis."""

    cdef ptrdiff_t rows, row_stride
    cdef qnn_transpose transpose

    def __init__(self, isa, rows, row_stride, itemsize):
        self.transpose = self.kernels.transpose_words if itemsize == 4 else self.kernels.transpose
        self.set(&self.rows, rows)
        self.set(&self.row_stride, row_stride)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        self.transpose(
            self.operand_at(context, at, 0), self.loop.strides[self.loop.rank - 1][0],
            self.operand_at(context, at, 1), self.row_stride, self.rows, count)


cdef enum:
    # Rows up to this size are filled many at a time and then overwritten, which spares calls.
    SHORT_PADDED_ROW = 512
    PADDED_BYTES = 4096


cdef class PadStep(LoopStep):
    """Surround the input with a constant. The nest is over the output's rows."""

    cdef Span inside[MAX_RANK]
    cdef ptrdiff_t left, middle, right
    cdef uint8_t value

    def __init__(self, isa, inside, left, middle, right, value):
        cdef int axis
        for axis, (begin, end) in enumerate(inside):
            self.set(&self.inside[axis].begin, begin)
            self.set(&self.inside[axis].end, end)
        self.set(&self.left, left)
        self.set(&self.middle, middle)
        self.set(&self.right, right)
        self.value = value

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef int axis, last = self.loop.rank - 1
        cdef uint8_t* output = self.operand_at(context, at, 0)
        cdef const uint8_t* input = self.operand_at(context, at, 1)
        cdef Span rows = self.inside[last]
        cdef ptrdiff_t size = self.left + self.middle + self.right
        cdef ptrdiff_t stride = self.loop.strides[last][1], done = 0, first, end, some
        for axis in range(last):
            if not self.inside[axis].begin <= at.index[axis] < self.inside[axis].end:
                rows = Span(0, 0)
        rows = Span(rows.begin - at.index[last], rows.end - at.index[last])
        while done < count:
            some = min(count - done, PADDED_BYTES // size) if size <= SHORT_PADDED_ROW else 1
            first, end = max(done, rows.begin), min(done + some, rows.end)
            if first < end and some == 1:
                memset(output + done * size, self.value, self.left)
                memcpy(output + done * size + self.left, input + done * stride, self.middle)
                memset(output + (done + 1) * size - self.right, self.value, self.right)
            else:
                memset(output + done * size, self.value, some * size)
                if first < end:
                    self.kernels.copy_runs(output + first * size + self.left, size,
                                           input + first * stride, stride, end - first, self.middle)
            done += some


cdef class InterleaveStep(LoopStep):
    """Take a byte from each of two to four planes in turn. The nest is over their rows."""

    cdef ptrdiff_t length
    cdef int planes

    def __init__(self, isa, length, planes):
        self.types, self.planes = "BBB", planes
        self.set(&self.length, length)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef const ptrdiff_t* strides = self.loop.strides[self.loop.rank - 1]
        self.kernels.interleave(
            self.operand_at(context, at, 0), self.operand_at(context, at, 1), strides[1],
            self.operand_at(context, at, 2), strides[2], count, self.length, self.planes)
