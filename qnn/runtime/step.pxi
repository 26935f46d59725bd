# What all steps share: their operands, their share of the work, and the steps fused onto them.

cdef extern from "runtime/team.h" nogil:
    enum:
        QNN_HAS_OPENMP

    ctypedef struct qnn_barrier:
        pass

    ctypedef struct qnn_tickets:
        pass

    void qnn_tickets_reset(qnn_tickets*)
    long qnn_tickets_take(qnn_tickets*)
    void qnn_barrier_reset(qnn_barrier*)
    void qnn_barrier_wait(qnn_barrier*, long)
    void qnn_run_team(int, void (*)(void*, int, int) noexcept nogil, void*)
    void qnn_adopt_openmp(bint)
    void qnn_before_fork()
    void qnn_after_fork_in_child()
    int omp_get_max_threads()

cdef enum:
    MAX_OPERANDS = 4
    MAX_RANK = 12
    CACHE_LINE = 64

# Steps take turns with the two counters, so that a thread can reset one while the other is in use.
cdef struct Booth:
    qnn_tickets tickets[16]  # two are used; the rest keeps other threads out of these cache lines

cdef struct Context:
    uint8_t** bases  # by slot
    uint8_t* scratch  # this thread's own
    Booth* booths  # by thread
    int thread, team, turn

cdef struct Span:
    ptrdiff_t begin, end


cdef inline ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline Span share(ptrdiff_t total, ptrdiff_t unit, int part, int parts) noexcept nogil:
    """Cut range(total) into `parts` at multiples of `unit`, and return one of them."""
    cdef ptrdiff_t units
    if parts == 1:
        return Span(0, total)
    units = ceil_div(total, unit)
    return Span(min(total, ceil_div(units * part, parts) * unit),
                min(total, ceil_div(units * (part + 1), parts) * unit))


cdef class Step:
    """Work that a team shares out. Operand 0 is the output; each is a slot and an offset."""

    cdef const qnn_kernels* kernels
    cdef ptrdiff_t slots[MAX_OPERANDS]
    cdef ptrdiff_t offsets[MAX_OPERANDS]
    cdef list kept
    cdef public Step follower
    cdef public int max_team
    cdef public bint checks_signals  # whether Python may handle Ctrl-C before this step
    cdef readonly ptrdiff_t scratch_bytes

    def __cinit__(self, InstructionSet isa, *args, **kwargs):
        self.kernels = &isa.table
        self.kept = [isa]
        self.max_team = 1

    def bind(self, operands):
        cdef int index
        for index, (slot, offset) in enumerate(operands):
            self.slots[index], self.offsets[index] = slot, offset

    cdef void* keep(self, array, dtype) except? NULL:
        """Return the data of a constant array, which then lives as long as the step."""
        if array is None:
            return NULL
        array = np.ascontiguousarray(array, dtype)
        self.kept.append(array)
        return cnp.PyArray_DATA(array)

    cdef qnn_requantization keep_requantization(self, parameters) except *:
        return qnn_requantization(
            <int32_t*>self.keep(parameters.bias, np.int32),
            <float*>self.keep(parameters.multiplier, np.float32),
            output_range(parameters.range),
        )

    cdef inline uint8_t* operand(self, const Context* context, int index) noexcept nogil:
        return <uint8_t*>(<uintptr_t>context.bases[self.slots[index]] + self.offsets[index])

    cdef void run(self, const Context* context) noexcept nogil:
        pass

    cdef void run_range(self, const Context* context, ptrdiff_t start,
                        ptrdiff_t count) noexcept nogil:
        """Compute part of a flat output. Only steps that can be followers have this."""

    cdef inline void finish(self, const Context* context, ptrdiff_t start,
                            ptrdiff_t count) noexcept nogil:
        """Hand finished bytes of the output to the fused steps while they are still in cache."""
        if self.follower is not None:
            self.follower.run_range(context, start, count)

    cdef void finish_pixels(self, const Context* context, ptrdiff_t start, ptrdiff_t pixels,
                            ptrdiff_t channels, Span done) noexcept nogil:
        """The same for the channels `done` of consecutive pixels."""
        cdef ptrdiff_t pixel
        if self.follower is None:
            return
        if done.end - done.begin == channels:
            self.finish(context, start, pixels * channels)
        else:
            for pixel in range(pixels):
                self.finish(context, start + pixel * channels + done.begin, done.end - done.begin)


cdef qnn_output_range output_range(limits) except *:
    return qnn_output_range(limits.zero_point, limits.low, limits.high)


cdef inline qnn_requantization from_channel(qnn_requantization all,
                                            ptrdiff_t channel) noexcept nogil:
    all.bias += channel
    if all.multiplier:
        all.multiplier += channel
    return all


cdef struct Loop:
    int rank
    ptrdiff_t shape[MAX_RANK]
    ptrdiff_t strides[MAX_RANK][MAX_OPERANDS]

cdef struct Position:
    ptrdiff_t index[MAX_RANK]
    ptrdiff_t offsets[MAX_OPERANDS]


cdef ptrdiff_t set_loop(Loop* loop, shape, operand_strides) except -1:
    """Fill a nest of loops, outermost first, and return its number of points."""
    cdef int axis, operand
    cdef ptrdiff_t points = 1
    loop.rank = len(shape)
    for axis in range(loop.rank):
        loop.shape[axis] = shape[axis]
        points *= loop.shape[axis]
        for operand in range(len(operand_strides)):
            loop.strides[axis][operand] = operand_strides[operand][axis]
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
        for operand in range(MAX_OPERANDS):
            at.offsets[operand] += at.index[axis] * loop.strides[axis][operand]
    return loop.shape[loop.rank - 1] - at.index[loop.rank - 1]


cdef inline ptrdiff_t advance(const Loop* loop, Position* at, ptrdiff_t count) noexcept nogil:
    """Move on by at most what remains in the innermost loop, and return what remains then."""
    cdef int axis, operand
    for axis in range(loop.rank - 1, -1, -1):
        if at.index[axis] + count == loop.shape[axis]:
            count = -at.index[axis]
        at.index[axis] += count
        for operand in range(MAX_OPERANDS):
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
        self.points, self.unit = set_loop(&self.loop, shape, operand_strides), unit

    cdef void run(self, const Context* context) noexcept nogil:
        cdef Span mine = share(self.points, self.unit, context.thread, context.team)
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
