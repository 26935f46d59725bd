# The step runner: a whole list of steps is one call, without the GIL, in one OpenMP region.

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_INCREF

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*)

HAS_OPENMP = bool(QNN_HAS_OPENMP)

# Slot 0 holds the null address, so a constant's offset is its address. Slot 1 is the arena, and
# the caller's inputs and then the outputs follow.
CONSTANT_SLOT, ARENA_SLOT, FIRST_ARRAY_SLOT = 0, 1, 2

cdef int chosen_threads = 0, default_threads = 1
cdef int64_t runs_begun = 0

cdef enum:
    OBJECT_BYTES = 256  # about what Python adds to a program for each of its small objects


def set_threads(int chosen, int default):
    global chosen_threads, default_threads
    chosen_threads, default_threads = chosen, default


cpdef int get_threads() noexcept:
    """Return the user's choice, or else the default within OpenMP's limit of the moment."""
    if not QNN_HAS_OPENMP:
        return 1
    return chosen_threads or min(default_threads, omp_get_max_threads())


def adopt_openmp(bint workers_spin):
    qnn_adopt_openmp(workers_spin)


def before_fork():
    qnn_before_fork()


def after_fork_in_child():
    qnn_after_fork_in_child()


cdef struct Job:
    void** steps
    Span stretch  # the steps to run now
    uint8_t** bases
    WorkCounters* counters
    uint8_t* scratch
    ptrdiff_t scratch_bytes
    double* times
    void* failed
    qnn_barrier barrier


cdef void work(void* argument, int thread, int team) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef Context context = Context(
        job.bases, job.scratch + thread * job.scratch_bytes, job.counters, thread, 1, 0,
        &job.failed)
    cdef size_t float_mode = swap_float_mode(QNN_STANDARD_FLOATS)
    cdef ptrdiff_t index
    cdef long arrivals = 0
    cdef int previous_team
    for index in range(job.stretch.begin, job.stretch.end):
        previous_team, context.team = context.team, min(team, (<Step>job.steps[index]).max_team)
        if index > job.stretch.begin and max(previous_team, context.team) > 1:
            arrivals, context.turn = arrivals + team, 1 - context.turn
            qnn_tickets_reset(&job.counters[thread].tickets[context.turn])
            qnn_barrier_wait(&job.barrier, arrivals)
        if job.times and thread == 0:
            job.times[index] = now()
        if thread < context.team:
            (<Step>job.steps[index]).run(&context)
    swap_float_mode(float_mode)


cdef int work_through(Job* job, ptrdiff_t count, int team) except -1:
    """Run all steps. A long job leaves its region now and then, for Python's signal handlers."""
    cdef int thread
    job.stretch, job.failed = Span(0, 0), NULL
    while job.stretch.end < count:
        if job.stretch.end:
            PyErr_CheckSignals()
        job.stretch = Span(job.stretch.end, job.stretch.end + 1)
        while job.stretch.end < count and not (<Step>job.steps[job.stretch.end]).checks_signals:
            job.stretch.end += 1
        qnn_barrier_reset(&job.barrier)
        for thread in range(team):
            qnn_tickets_reset(&job.counters[thread].tickets[0])
        with nogil:
            if team == 1:
                work(job, 0, 1)
            else:
                qnn_run_team(team, work, job)
    if job.failed:
        raise ModelError((<Step>job.failed).complaint)
    if job.times:
        job.times[count] = now()
    return 0


cdef class OutputLayout:
    cdef cnp.dtype dtype
    cdef int rank
    cdef cnp.npy_intp shape[MAX_RANK]
    cdef cnp.npy_intp strides[MAX_RANK]

    def __init__(self, dtype, shape, strides):
        cdef int axis
        self.dtype, self.rank = dtype, len(shape)
        for axis in range(self.rank):
            self.shape[axis], self.strides[axis] = shape[axis], strides[axis]

    cdef object allocate(self):
        Py_INCREF(self.dtype)  # the call takes a reference over
        return PyArray_NewFromDescr(
            np.ndarray, self.dtype, self.rank, self.shape, self.strides, NULL, 0, NULL)


cdef class Program:
    """Steps bound to slots. It holds no address of a caller's, so any number may run it at once.

    `arenas` is a list of idle work buffers, which the programs of one owner share.
    `allocate(size)` makes another, aligned to a cache line.
    """

    cdef readonly object template  # owns all that the steps point to, but for what is `derived`
    cdef tuple layouts
    cdef void** steps
    cdef ptrdiff_t count
    cdef list arenas, derived
    cdef object allocate
    cdef int max_team
    cdef public bint is_brief  # not worth waking a worker for
    cdef public bint is_fine_grained  # its barriers may cost more than its team saves
    cdef TeamTiming timing
    cdef readonly ptrdiff_t arena_bytes, scratch_bytes
    cdef public ptrdiff_t nbytes
    cdef readonly int64_t last_used

    def __init__(self, template, outputs, list arenas, allocate):
        self.template, self.arenas, self.allocate = template, arenas, allocate
        self.layouts = tuple([OutputLayout(*output) for output in outputs])
        self.max_team, self.nbytes = 1, OBJECT_BYTES * (3 + len(outputs))

    def __dealloc__(self):
        PyMem_Free(self.steps)

    cdef void reserve_steps(self, ptrdiff_t count, ptrdiff_t size) except *:
        """Allocate pointers to `count` steps, and `size` bytes after them."""
        self.steps, self.count = <void**>PyMem_Malloc(count * sizeof(void*) + size), count
        self.nbytes += size
        if not self.steps:
            raise MemoryError

    cpdef tuple allocate_outputs(self):
        return tuple([(<OutputLayout>layout).allocate() for layout in self.layouts])

    cdef int team(self, int threads) noexcept:
        return 1 if self.max_team == 1 else min(self.max_team, threads or get_threads())

    cdef object take_arena(self, int team):
        cdef ptrdiff_t size = (
            self.arena_bytes + team * (self.scratch_bytes + sizeof(WorkCounters)))
        try:
            arena = self.arenas.pop()
        except IndexError:
            return self.allocate(size)
        if cnp.PyArray_SIZE(arena) >= size:
            return arena
        del arena
        return self.allocate(size)

    def reserve(self):
        """Allocate now what a run would otherwise allocate first."""
        self.arenas.append(self.take_arena(self.team(0)))

    cpdef run(self, tuple arrays, int threads=0, cnp.ndarray times=None):
        """Run on inputs and outputs of the planned layouts; 0 threads means the global setting.

        `times` receives the moment at which each step began, and then the end.
        """
        global runs_begun
        runs_begun = self.last_used = runs_begun + 1
        cdef int team = self.team(threads)
        cdef ptrdiff_t index
        cdef Job job
        cdef bint is_timed = team > 1 and self.is_brief and times is None
        cdef double start = now() if is_timed else 0
        arena = self.take_arena(team)
        if is_timed and not should_share(&self.timing, start, self.is_fine_grained):
            team = 1
        job.bases = <uint8_t**>PyMem_Malloc((2 + len(arrays)) * sizeof(void*))
        if not job.bases:
            raise MemoryError
        job.bases[0] = NULL
        job.bases[1] = <uint8_t*>cnp.PyArray_DATA(arena)
        for index in range(len(arrays)):
            job.bases[2 + index] = <uint8_t*>cnp.PyArray_DATA(<cnp.ndarray>arrays[index])
        job.steps = self.steps
        job.scratch, job.scratch_bytes = job.bases[1] + self.arena_bytes, self.scratch_bytes
        job.counters = <WorkCounters*>(job.scratch + team * self.scratch_bytes)
        job.times = NULL if times is None else <double*>cnp.PyArray_DATA(times)
        try:
            work_through(&job, self.count, team)
        finally:
            PyMem_Free(job.bases)
            self.arenas.append(arena)
        if is_timed:
            record_timing(&self.timing, team > 1, start)

    def __call__(self, tuple inputs, int threads=0):
        """Run into fresh outputs."""
        outputs = self.allocate_outputs()
        self.run(inputs + outputs, threads)
        return outputs
