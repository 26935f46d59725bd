# Binding: from the steps that were planned for one shape to a Program for another.

# A row of the buffers that link.py lists: those of the arena first, in the order of first use.
cdef struct Lease:
    ptrdiff_t slot, size, first, last  # `size` is an entry of the tape


cdef ptrdiff_t place_lowest(const Lease* leases, ptrdiff_t count, const double* values,
                            ptrdiff_t* starts, ptrdiff_t* live) noexcept:
    """Give each buffer the lowest offset that is free while it lives; return the extent."""
    cdef ptrdiff_t index, place, other, kept, size, start, alive = 0, extent = 0
    for index in range(count):
        size, start, kept = <ptrdiff_t>values[leases[index].size], 0, 0
        for place in range(alive):
            live[kept] = live[place]
            kept += leases[live[place]].last >= leases[index].first
        place = 0
        while place < kept and start + size > starts[live[place]]:
            other, place = live[place], place + 1
            start = round_up(starts[other] + <ptrdiff_t>values[leases[other].size], CACHE_LINE)
        memmove(live + place + 1, live + place, (kept - place) * sizeof(ptrdiff_t))
        live[place], starts[index], alive = index, start, kept + 1
        extent = max(extent, start + size)
    return extent


cdef ptrdiff_t place_by_size(const Lease* leases, ptrdiff_t count, const double* values,
                             ptrdiff_t* starts, ptrdiff_t* latest) noexcept:
    """Let a buffer take the place only of one of its own size.

    Threads split both alike, so none writes where another's cache holds an older tensor.
    """
    cdef ptrdiff_t index, place, places = 0, extent = 0
    for index in range(count):
        for place in range(places):
            if (leases[latest[place]].last < leases[index].first
                    and values[leases[latest[place]].size] == values[leases[index].size]):
                starts[index], latest[place] = starts[latest[place]], index
                break
        else:
            starts[index], latest[places], places = extent, index, places + 1
            extent = round_up(extent + <ptrdiff_t>values[leases[index].size], CACHE_LINE)
    return extent


cdef enum:
    CACHED_ARENA = 8 << 20  # beyond this a tensor has left the caches before its place is reused


cdef class Template:
    """A bound step is a copy of its prototype's bytes, with the sizes of a replay patched in.

    `chains` lists each step with its followers. `operands` has a row of buffer and offset for
    each operand of each of those in turn. `constants` are the arrays of the last buffers.
    """

    cdef Tape tape
    cdef list chains, constants, outputs
    cdef cnp.ndarray leases, operands
    cdef ptrdiff_t arena_count, step_bytes
    cdef int margin, is_brief, is_fine_grained

    def __init__(self, Tape tape, chains, leases, constants, operands, outputs, margin, traits):
        cdef Step step
        self.tape, self.chains, self.constants, self.outputs = tape, chains, constants, outputs
        self.leases, self.operands = np.array(leases, np.intp), np.array(operands, np.intp)
        self.arena_count = sum([lease[0] == ARENA_SLOT for lease in leases])
        self.step_bytes = sum([step.footprint() for chain in chains for step in chain])
        self.margin = tape.entry(margin)
        self.is_brief, self.is_fine_grained = map(tape.entry, traits)
        tape.close()

    def resolve(self, tuple arrays, value):
        """Return what the Sizes in `value` are for arrays that fit the template."""
        cdef double[::1] values = np.empty(self.tape.count)
        objects = list(arrays)
        self.tape.replay(&values[0], objects)
        return resolved(value, &values[0], objects)

    def bind(self, tuple arrays, list arenas, allocate, bint for_threads):
        """Return the Program for these arrays, or None if they take another way through planning.

        `for_threads` says that a team is expected to run it, which pays for a larger arena.
        """
        cdef list objects = list(arrays)
        cdef Program program
        cdef double* values = <double*>PyMem_Malloc(
            (self.tape.count + 2 * len(self.leases)) * sizeof(double))
        if not values:
            raise MemoryError
        cdef ptrdiff_t* starts = <ptrdiff_t*>(values + self.tape.count)
        try:
            if not self.tape.replay(values, objects):
                return None
            program = Program(self, resolved(self.outputs, values, objects), arenas, allocate)
            program.is_brief = values[self.is_brief] != 0
            program.is_fine_grained = values[self.is_fine_grained] != 0
            program.arena_bytes = self.place(
                values, objects, starts, for_threads and not program.is_brief)
            self.copy_steps(program, values, objects, starts)
        finally:
            PyMem_Free(values)
        program.derived = objects[len(arrays):]
        for each in program.derived:
            program.nbytes += OBJECT_BYTES + (
                cnp.PyArray_NBYTES(each) if cnp.PyArray_Check(each) else 0)
        return program

    cdef ptrdiff_t place(self, const double* values, list objects, ptrdiff_t* starts,
                         bint for_threads) except -1:
        """Write where each buffer starts in its slot, and return the size of the arena."""
        cdef const Lease* leases = <Lease*>cnp.PyArray_DATA(self.leases)
        cdef ptrdiff_t index, count = len(self.leases), extent = CACHED_ARENA + 1
        cdef ptrdiff_t margin = round_up(<ptrdiff_t>values[self.margin], CACHE_LINE)
        memset(starts, 0, count * sizeof(ptrdiff_t))
        if for_threads:
            extent = place_by_size(leases, self.arena_count, values, starts, starts + count)
        if extent > CACHED_ARENA:
            extent = place_lowest(leases, self.arena_count, values, starts, starts + count)
        for index in range(self.arena_count):
            starts[index] += margin
        for index, array in enumerate(self.constants, count - len(self.constants)):
            starts[index] = <uintptr_t>cnp.PyArray_DATA(resolved(array, values, objects))
        return round_up(extent + 2 * margin, CACHE_LINE)

    cdef void copy_steps(self, Program program, const double* values, list objects,
                         const ptrdiff_t* starts) except *:
        cdef const Lease* leases = <Lease*>cnp.PyArray_DATA(self.leases)
        cdef const ptrdiff_t* rows = <ptrdiff_t*>cnp.PyArray_DATA(self.operands)
        cdef ptrdiff_t index, count = len(self.operands)
        cdef Step prototype
        cdef void** link
        program.reserve_steps(len(self.chains), count * sizeof(Operand) + self.step_bytes)
        cdef Operand* operands = <Operand*>(program.steps + program.count)
        cdef char* copy = <char*>(operands + count)
        for index in range(count):
            operands[index] = Operand(
                leases[rows[2 * index]].slot,
                starts[rows[2 * index]] + <ptrdiff_t>values[rows[2 * index + 1]])
        for index, chain in enumerate(self.chains):
            link = program.steps + index
            for prototype in <list>chain:
                prototype.copy_to(copy, values, objects)
                link[0], (<Step><void*>copy).operands = copy, operands
                link = &(<Step><void*>copy).follower
                program.max_team = max(program.max_team, (<Step><void*>copy).max_team)
                program.scratch_bytes = max(
                    program.scratch_bytes, round_up((<Step><void*>copy).scratch_bytes, CACHE_LINE))
                operands += prototype.operand_count
                copy += prototype.footprint()
