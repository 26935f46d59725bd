# Element-wise steps, and the chains that fusion makes of them.

cdef enum:
    TILE_BYTES = 4096  # a few of these stay in L1, and one hides the cost of a kernel call
    # Room for fill_runs to overshoot, and for a load not to look like a store 4096 bytes away.
    TILE_PITCH = 5120
    PASSING_TILES = 5  # for results within a chain; each input has one more to be gathered in
    ROW_OPERANDS = 4

CHAIN_TILES = PASSING_TILES

# Where an operand's elements are: in a tile, else in a constant that repeats, else at equal places
# in memory, else along a nest.
cdef struct Route:
    int tile  # or -1
    uint32_t period  # or 0
    int rank  # of the nest: 0, or else 2 or more
    ptrdiff_t itemsize
    ptrdiff_t shape[MAX_RANK]
    ptrdiff_t strides[MAX_RANK]


cdef void repeat_run(const qnn_kernels* kernels, uint8_t* tile, const uint8_t* run,
                     ptrdiff_t size, ptrdiff_t count) noexcept nogil:
    if size < CACHE_LINE:
        kernels.fill_runs(tile, run, 0, 1, count * size, size)
    else:
        kernels.copy_runs(tile, size, run, 0, count, size)


cdef uint8_t* gather_block(const qnn_kernels* kernels, const Route* route, uint8_t* base,
                           uint8_t* tile, ptrdiff_t start, ptrdiff_t count) noexcept nogil:
    """Return `count` consecutive elements of a nest: where they lie, or else copied to `tile`."""
    cdef int axis, last = route.rank - 1
    cdef ptrdiff_t length = route.shape[last], size = route.itemsize, done = 0
    cdef ptrdiff_t row_stride = route.strides[last - 1]
    cdef ptrdiff_t index[MAX_RANK]
    cdef ptrdiff_t rest, rows, columns
    cdef uint8_t* source
    while done < count:
        rest, source = start + done, base
        for axis in range(last, -1, -1):
            if rest < route.shape[axis]:  # spares a division
                index[axis], rest = rest, 0
            else:
                index[axis], rest = rest % route.shape[axis], rest // route.shape[axis]
            source += index[axis] * route.strides[axis]
        rows, columns = 1, min(length - index[last], count - done)
        if columns == count and route.strides[last]:
            return source
        if columns == length:
            rows = min((count - done) // length, route.shape[last - 1] - index[last - 1])
        if not route.strides[last]:
            kernels.fill_runs(tile + done * size, source, row_stride, rows, columns * size, size)
        elif rows > 1 and not row_stride:
            repeat_run(kernels, tile + done * size, source, columns * size, rows)
        else:
            kernels.copy_runs(
                tile + done * size, columns * size, source, row_stride, rows, columns * size)
        done += rows * columns
    return tile


cdef qnn_row_kernel find_row_kernel(Step step, str name) except NULL:
    cdef const char* types
    cdef qnn_row_kernel kernel = qnn_find_row_kernel(step.kernels, name.encode(), &types)
    if not kernel:
        raise KeyError(name)
    step.types = types.decode()
    return kernel


cdef class RowStep(Step):
    """A row kernel over a dense output. Schedule.rows sets its routes, and fuse.py its tiles."""

    cdef qnn_row_kernel kernel
    cdef const void* parameters
    cdef ptrdiff_t size
    cdef public ptrdiff_t block  # the elements that a chain from this step on takes at a time
    cdef public int leader_shift  # log2 of the itemsize of the step that this one follows
    cdef Route routes[ROW_OPERANDS]

    def __init__(self, isa, str kernel, parameters=None):
        """`parameters` are the bytes of the struct that isa/kernels.h declares for the kernel.

        A third input takes their place.
        """
        self.kernel = find_row_kernel(self, kernel)
        if parameters is not None:
            self.parameters = self.keep(np.frombuffer(parameters, np.uint8).copy(), np.uint8)

    def cover(self, size, itemsizes):
        """An output of itemsize 0 is one place, which all blocks add to."""
        cdef int index
        self.set(&self.size, size)
        self.block = TILE_BYTES // max(itemsizes) // CACHE_LINE * CACHE_LINE
        for index, itemsize in enumerate(itemsizes):
            self.routes[index].tile, self.routes[index].itemsize = -1, itemsize

    def walk(self, int index, shape, strides):
        """Read an input along a nest whose innermost stride is 0 or the itemsize."""
        cdef Route* route = &self.routes[index]
        cdef int axis
        if len(shape) == 1:
            shape, strides = (1, *shape), (0, *strides)
        route.rank = len(shape)
        for axis in range(route.rank):
            self.set(&route.shape[axis], shape[axis])
            self.set(&route.strides[axis], strides[axis])

    def repeat(self, int index, int period):
        """Read an input whose memory repeats its `period` elements for a further block."""
        self.routes[index].period = period

    def use_tile(self, int index, int tile):
        self.routes[index].tile = tile

    cdef void run(self, const Context* context) noexcept nogil:
        self.run_span(context, share(self.size, 256, context.thread, context.team))

    cdef void run_range(self, const Context* context, ptrdiff_t start,
                        ptrdiff_t count) noexcept nogil:
        self.run_span(
            context, Span(start >> self.leader_shift, (start + count) >> self.leader_shift))

    cdef void run_span(self, const Context* context, Span mine) noexcept nogil:
        cdef uint8_t memory[(PASSING_TILES + ROW_OPERANDS - 1) * TILE_PITCH + CACHE_LINE]
        cdef uint8_t* tiles = memory + -<uintptr_t>memory % CACHE_LINE
        cdef ptrdiff_t count = 0
        cdef Span whole = mine
        cdef void* link
        if mine.end - mine.begin > 2 * self.block:
            count = self.unaligned(context, mine.begin)
        while mine.begin < mine.end:
            count, link = count or min(self.block, mine.end - mine.begin), <void*>self
            while link:
                (<RowStep>link).run_block(context, tiles, mine.begin, count, whole)
                link = (<RowStep>link).follower
            mine.begin, count = mine.begin + count, 0

    cdef inline ptrdiff_t unaligned(self, const Context* context, ptrdiff_t start) noexcept nogil:
        """Return after how many elements no store of the chain's result straddles cache lines."""
        cdef void* last = <void*>self
        while (<RowStep>last).follower and (<RowStep>(<RowStep>last).follower).routes[0].itemsize:
            last = (<RowStep>last).follower
        cdef ptrdiff_t size = (<RowStep>last).routes[0].itemsize
        cdef uint8_t* output = (<RowStep>last).operand(context, 0) + start * size
        return <ptrdiff_t>(-<uintptr_t>output % CACHE_LINE) // size if size else 0

    cdef inline void run_block(self, const Context* context, uint8_t* tiles, ptrdiff_t start,
                               ptrdiff_t count, Span whole) noexcept nogil:
        cdef uint8_t* at[ROW_OPERANDS]
        cdef const Route* route
        cdef int index
        at[2], at[3] = NULL, <uint8_t*>self.parameters
        for index in range(self.operand_count):
            route = &self.routes[index]
            if route.tile >= 0:
                at[index] = tiles + route.tile * TILE_PITCH
            elif route.period:
                at[index] = self.operand(context, index) + start % route.period * route.itemsize
            elif not route.rank:
                at[index] = self.operand(context, index) + start * route.itemsize
            else:
                at[index] = gather_block(
                    self.kernels, route, self.operand(context, index),
                    tiles + (PASSING_TILES + index - 1) * TILE_PITCH, start, count)
        self.apply(at, start, count, whole)

    cdef void apply(self, uint8_t** at, ptrdiff_t start, ptrdiff_t count,
                    Span whole) noexcept nogil:
        """Compute one of the blocks, which come in order, of the span `whole`."""
        self.kernel(at[0], at[1], at[2], count, at[3])


cdef class RowParametersStep(LoopStep):
    """A row kernel that finds the parameters of each row in its second input."""

    cdef qnn_row_kernel kernel

    def __init__(self, isa, str kernel):
        self.kernel = find_row_kernel(self, kernel)

    cdef void run_stretch(self, const Context* context, const Position* at,
                          ptrdiff_t count) noexcept nogil:
        cdef ptrdiff_t itemsize = self.loop.strides[self.loop.rank - 1][0]
        self.kernel(self.operand_at(context, at, 0), self.operand_at(context, at, 1), NULL, count,
                    self.operand_at(context, at, 2))
        self.finish(context, at.offsets[0], count * itemsize)
