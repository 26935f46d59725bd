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
    CACHE_LINE = 64

# Steps take turns with the two counters, so that a thread can reset one while the other is in use.
cdef struct WorkCounters:
    qnn_tickets tickets[16]  # two are used; the rest keeps other threads out of these cache lines

cdef struct Context:
    uint8_t** bases  # by slot
    uint8_t* scratch  # this thread's own
    WorkCounters* counters  # by thread
    int thread, team, turn
    void** failed  # receives a step that has met data on which it cannot work

cdef struct Operand:
    ptrdiff_t slot, offset

cdef enum:
    WHOLE, REAL, ADDRESS

# A field that differs from one shape to the next, and where a replay leaves its value.
cdef struct Patch:
    int offset, kind, source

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
    """Work that a team shares out. Its operands are its outputs and then its inputs.

    What runs is a copy of the step's bytes that Template.bind makes for a shape. So fields that
    depend on sizes are written through `set`, and a run changes none.
    """

    cdef const qnn_kernels* kernels
    cdef const Operand* operands
    cdef void* follower
    cdef list kept
    cdef bytearray patches
    cdef public int operand_count
    cdef public str types  # NumPy's code for the type of each of the first operands; "." for any
    cdef public str complaint  # what it means if the step fails
    cdef ptrdiff_t max_team, checks_signals, scratch_bytes

    def __cinit__(self, InstructionSet isa, *args, **kwargs):
        self.kernels = &isa.table
        self.kept, self.patches, self.types, self.complaint = [isa], bytearray(), "", ""

    def share_out(self, max_team, checks_signals):
        """`checks_signals` says whether Python may handle Ctrl-C before this step."""
        self.set(&self.max_team, max_team)
        self.set(&self.checks_signals, checks_signals)

    cdef void patch(self, void* field, int kind, int source) except *:
        cdef Patch patch = Patch(<char*>field - <char*><void*>self, kind, source)
        self.patches += (<char*>&patch)[:sizeof(Patch)]

    cdef void set(self, ptrdiff_t* field, size) except *:
        if isinstance(size, Size):
            self.patch(field, WHOLE, (<Size>size).index)
        else:
            field[0] = int(size)

    cdef void set_real(self, double* field, size) except *:
        if isinstance(size, Size):
            self.patch(field, REAL, (<Size>size).index)
        else:
            field[0] = size

    cdef void table(self, const void* field, array, dtype) except *:
        """Point the pointer at `field` to an array, which may be derived or hold Sizes."""
        if tape_of(array) is None:
            (<void**>field)[0] = self.keep(array, dtype)
        else:
            array = derive(np.ascontiguousarray, array, dtype)
            self.patch(<void*>field, ADDRESS, (<Derived>array).index)

    cdef void need_scratch(self, size) except *:
        """Ask for this many bytes for each thread. Call it at most once."""
        self.set(&self.scratch_bytes, size)

    cdef ptrdiff_t footprint(self) noexcept:
        return round_up(Py_TYPE(self).tp_basicsize, 16)

    cdef void copy_to(self, char* copy, const double* values, list objects) except *:
        cdef const Patch* patches = <Patch*><char*>self.patches
        cdef Patch patch
        memcpy(copy, <void*>self, Py_TYPE(self).tp_basicsize)
        for patch in patches[:len(self.patches) // sizeof(Patch)]:
            if patch.kind == WHOLE:
                (<ptrdiff_t*>(copy + patch.offset))[0] = <ptrdiff_t>values[patch.source]
            elif patch.kind == REAL:
                (<double*>(copy + patch.offset))[0] = values[patch.source]
            else:
                (<void**>(copy + patch.offset))[0] = cnp.PyArray_DATA(objects[patch.source])

    cdef void* keep(self, array, dtype) except? NULL:
        """Return the data of a constant array, which then lives as long as the step."""
        if array is None:
            return NULL
        array = np.ascontiguousarray(array, dtype)
        self.kept.append(array)
        return cnp.PyArray_DATA(array)

    cdef qnn_requantization keep_requantization(self, parameters) except *:
        return qnn_requantization(
            parameters.result,
            <int32_t*>self.keep(parameters.bias, np.int32),
            <float*>self.keep(parameters.multiplier, np.float32),
            output_range(parameters.range),
        )

    cdef inline uint8_t* operand(self, const Context* context, int index) noexcept nogil:
        cdef Operand operand = self.operands[index]
        return <uint8_t*>(<uintptr_t>context.bases[operand.slot] + operand.offset)

    cdef inline void fail(self, const Context* context) noexcept nogil:
        """Make the program raise `complaint`. The steps after this one still run."""
        context.failed[0] = <void*>self

    cdef void run(self, const Context* context) noexcept nogil:
        """Do this thread's share."""

    cdef void run_span(self, const Context* context, Span rows) noexcept nogil:
        """Compute some rows alone: the points of the step's nest of loops."""

    cdef void run_range(self, const Context* context, ptrdiff_t start,
                        ptrdiff_t count) noexcept nogil:
        """Compute part of a flat output. Only steps that can be followers have this."""

    cdef inline void finish(self, const Context* context, ptrdiff_t start,
                            ptrdiff_t count) noexcept nogil:
        """Hand finished bytes of the output to the fused steps while they are still in cache."""
        if self.follower:
            (<Step>self.follower).run_range(context, start, count)

    cdef void finish_pixels(self, const Context* context, ptrdiff_t start, ptrdiff_t pixels,
                            ptrdiff_t channels, Span done) noexcept nogil:
        """The same for the channels `done` of consecutive pixels."""
        cdef ptrdiff_t pixel
        if not self.follower:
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
    all.multiplier += channel
    return all
