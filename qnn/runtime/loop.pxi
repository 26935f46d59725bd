# Nests of loops, and the steps that are one.

cdef enum:
    MAX_RANK = 12
    MAX_WALKED = 6  # the first operands of a step; it reaches any others as a whole

cdef struct Loop:
    int rank
    ptrdiff_t shape[MAX_RANK]
    ptrdiff_t strides[MAX_RANK][MAX_WALKED]

cdef struct Position:
    ptrdiff_t index[MAX_RANK]
    ptrdiff_t offsets[MAX_WALKED]


cdef object set_loop(Step step, Loop* loop, shape, operand_strides):
    """Fill a step's nest of loops, outermost first, and return its number of points."""
    cdef int axis, operand
    if len(shape) > MAX_RANK or len(operand_strides) > MAX_WALKED:
        raise ValueError(f"a step cannot walk {len(operand_strides)} operands of shape {shape}")
    loop.rank, points = len(shape), 1
    for axis in range(loop.rank):
        step.set(&loop.shape[axis], shape[axis])
        points *= shape[axis]
        for operand in range(len(operand_strides)):
            step.set(&loop.strides[axis][operand], operand_strides[operand][axis])
    return points


cdef inline ptrdiff_t seek(const Loop* loop, Position* at, ptrdiff_t point) noexcept nogil:
    """Go to a point of the nest, and return how many remain in its innermost loop."""
    cdef int axis, operand
    memset(at.offsets, 0, sizeof(at.offsets))
    for axis in range(loop.rank - 1, -1, -1):
        if point < loop.shape[axis]:  # spares a division, which costs as much as a short row
            at.index[axis], point = point, 0
        else:
            at.index[axis], point = point % loop.shape[axis], point // loop.shape[axis]
        for operand in range(MAX_WALKED):
            at.offsets[operand] += at.index[axis] * loop.strides[axis][operand]
    return loop.shape[loop.rank - 1] - at.index[loop.rank - 1]


cdef inline ptrdiff_t advance(const Loop* loop, Position* at, ptrdiff_t count) noexcept nogil:
    """Move on by at most what remains in the innermost loop, and return what remains then."""
    cdef int axis, operand
    for axis in range(loop.rank - 1, -1, -1):
        if at.index[axis] + count == loop.shape[axis]:
            count = -at.index[axis]
        at.index[axis] += count
        for operand in range(MAX_WALKED):
            at.offsets[operand] += count * loop.strides[axis][operand]
        if at.index[axis]:
            break
        count = 1
    return loop.shape[loop.rank - 1] - at.index[loop.rank - 1]


cdef class LoopStep(Step):
    """A step over a nest of loops, of which a subclass runs stretches of the innermost."""

    cdef Loop loop
    cdef ptrdiff_t points, unit

    def loop_over(self, shape, operand_strides, unit=1):
        """Set the nest. Threads divide its points at multiples of `unit`."""
        self.set(&self.points, set_loop(self, &self.loop, shape, operand_strides))
        self.set(&self.unit, unit)

    cdef void run(self, const Context* context) noexcept nogil:
        self.run_span(context, share(self.points, self.unit, context.thread, context.team))

    cdef void run_span(self, const Context* context, Span mine) noexcept nogil:
        cdef Position at
        cdef ptrdiff_t count = seek(&self.loop, &at, mine.begin)
        while mine.begin < mine.end:
            count = min(count, mine.end - mine.begin)
            self.run_stretch(context, &at, count)
            mine.begin += count
            count = advance(&self.loop, &at, count)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        pass

    cdef inline uint8_t* operand_at(self, const Context* context, const Position* at,
                                    int index) noexcept nogil:
        return self.operand(context, index) + at.offsets[index]
