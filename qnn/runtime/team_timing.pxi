# Whether a brief program should use its team. What threads cost depends on whether the workers are
# awake and on how far apart the system has put them, so this goes by the clock.

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef enum:
    TRIAL_PERIOD = 512
    TRIAL_CALLS = 8  # the best one counts, since the first wake the workers and move the data

cdef double BURST_GAP = 100e-6  # after a longer pause the workers may be asleep
cdef double last_end = 0

cdef struct TeamTiming:
    double seconds[2]  # of a call alone, and with the team; 0 until one has been timed
    unsigned int calls
    bint shares


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef bint should_share(TeamTiming* timing, double start, bint in_doubt) noexcept:
    """Share only in a burst. If in doubt go the faster way, but try the other now and then."""
    cdef unsigned int phase = timing.calls % TRIAL_PERIOD
    if phase == 0 or phase >= TRIAL_CALLS:
        timing.shares = (timing.seconds[1] < timing.seconds[0]) != (phase == 0)
    return start - last_end < BURST_GAP and (timing.shares or not in_doubt)


cdef void record_timing(TeamTiming* timing, bint shared, double start) noexcept:
    global last_end
    cdef bint in_burst = start - last_end < BURST_GAP
    cdef unsigned int phase = timing.calls % TRIAL_PERIOD
    cdef double* estimate = &timing.seconds[shared]
    last_end = now()
    if not in_burst:
        return
    timing.calls += 1
    if phase >= TRIAL_CALLS and estimate[0]:
        estimate[0] *= 1.05 if last_end - start > estimate[0] else 0.95  # tracks the median
    elif phase == 0 or not estimate[0] or last_end - start < estimate[0]:
        estimate[0] = last_end - start
