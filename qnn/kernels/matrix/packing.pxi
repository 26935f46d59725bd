# The passes over weights that are too slow in NumPy. All arrays but `values` are contiguous.

CENTRED_TOGETHER = 64  # outputs; a transposed weight has so many in a cache line


def centre_weights(InstructionSet isa, cnp.ndarray values, cnp.ndarray zero_points):
    """Return (out, taps, in) 8-bit `values` of any strides, less int16 zero points.

    The result is contiguous. It is int8 if there was nothing to subtract, and else int16.
    """
    cdef ptrdiff_t outputs = values.shape[0], taps = values.shape[1], inputs = values.shape[2]
    cdef ptrdiff_t channel, tap, index, length = taps * inputs
    cdef uint8_t flip = 128 if values.dtype == np.int8 else 0
    cdef cnp.ndarray gathered, centred
    cdef const uint8_t* source
    cdef int16_t* target
    cdef int16_t centre
    if values.strides[0] == 1 and outputs > 1:
        gathered = np.empty((outputs, taps, inputs), values.dtype)
        for tap in range(taps):
            isa.table.transpose(<uint8_t*>cnp.PyArray_GETPTR3(gathered, 0, tap, 0), length,
                                <uint8_t*>cnp.PyArray_GETPTR3(values, 0, tap, 0),
                                values.strides[2], inputs, outputs)
    else:
        gathered = np.ascontiguousarray(values)
    if flip and not zero_points.any():
        return gathered
    centred = np.empty((outputs, taps, inputs), np.int16)
    source, target = <uint8_t*>cnp.PyArray_DATA(gathered), <int16_t*>cnp.PyArray_DATA(centred)
    for channel in range(outputs):
        centre = (<int16_t*>cnp.PyArray_DATA(zero_points))[channel] + flip
        for index in range(length):
            target[index] = (source[index] ^ flip) - centre
        source, target = source + length, target + length
    return centred


ctypedef fused weight_t:
    int8_t
    int16_t


cdef void measure(const weight_t* weights, ptrdiff_t count, int64_t* found,
                  ptrdiff_t pitch) noexcept nogil:
    cdef int16_t weight, partial_total, partial_magnitude, low = 0, high = 0
    cdef ptrdiff_t index
    while count > 0:
        partial_total = partial_magnitude = 0
        for index in range(min(count, 128)):  # 128 * 255 fits int16
            weight = weights[index]
            partial_total += weight
            partial_magnitude += max(weight, <int16_t>-weight)
            low, high = min(low, weight), max(high, weight)
        found[0] += partial_total
        found[pitch] += partial_magnitude
        weights, count = weights + 128, count - 128
    found[2 * pitch], found[3 * pitch] = low, high


def measure_weights(cnp.ndarray centred):
    """Return each output's sum, its sum of magnitudes, and its lowest and highest weight or 0."""
    cdef ptrdiff_t rows = centred.shape[0], length = centred.shape[1] * centred.shape[2], row
    cdef cnp.ndarray result = np.zeros((4, rows), np.int64)
    cdef int64_t* found = <int64_t*>cnp.PyArray_DATA(result)
    for row in range(rows):
        if cnp.PyArray_ITEMSIZE(centred) == 1:
            measure(<int8_t*>cnp.PyArray_GETPTR1(centred, row), length, found + row, rows)
        else:
            measure(<int16_t*>cnp.PyArray_GETPTR1(centred, row), length, found + row, rows)
    return result


cdef inline void gather_groups(uint8_t* target, const uint8_t* source, ptrdiff_t count,
                               ptrdiff_t pitch, ptrdiff_t size) noexcept nogil:
    """Take a cache line of one row at a time: rows often lie in the same set of the cache."""
    cdef ptrdiff_t start = 0, groups, group, row
    while start < pitch:
        groups = min(max(CACHE_LINE // size, 1), (pitch - start) // size)
        for row in range(count):
            for group in range(groups):
                memcpy(target + start * count + (group * count + row) * size,
                       source + start + row * pitch + group * size, size)
        start += groups * size


def interleave(cnp.ndarray rows, ptrdiff_t group_bytes, cnp.ndarray panel):
    """Write the first group of each row, then the second of each, and so on."""
    cdef const uint8_t* source = <uint8_t*>cnp.PyArray_DATA(rows)
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(panel)
    cdef ptrdiff_t count = rows.shape[0], pitch = cnp.PyArray_NBYTES(rows) // count
    if group_bytes == 4:  # the usual sizes, as constants, save a call for each group
        gather_groups(target, source, count, pitch, 4)
    elif group_bytes == 8:
        gather_groups(target, source, count, pitch, 8)
    else:
        gather_groups(target, source, count, pitch, group_bytes)


cdef inline void transform_weights(int16_t* g, int step) noexcept nogil:
    """Spread three weights over six; winograd/transforms.h explains the scaling."""
    cdef int16_t first = g[0], middle = g[step], last = g[2 * step]
    g[0], g[5 * step] = 6 * first, 6 * last
    g[step], g[2 * step] = -4 * (first + last + middle), -4 * (first + last - middle)
    g[3 * step], g[4 * step] = first + 4 * last + 2 * middle, first + 4 * last - 2 * middle


def winograd_weights(cnp.ndarray taps, cnp.ndarray transformed):
    """Transform int16 taps of shape (9, n) into (36, n). The results must fit int16."""
    cdef const int16_t* source = <int16_t*>cnp.PyArray_DATA(taps)
    cdef int16_t* target = <int16_t*>cnp.PyArray_DATA(transformed)
    cdef ptrdiff_t count = taps.shape[1], start = 0, length, index
    cdef int16_t g[36 * 256]  # many filters at a time, so that each loop over them vectorizes
    cdef int x, y
    while start < count:
        length = min(count - start, 256)
        for x in range(3):
            for y in range(3):
                memcpy(g + (6 * y + x) * 256, source + (3 * y + x) * count + start, 2 * length)
            for index in range(length):
                transform_weights(g + x * 256 + index, 6 * 256)
        for y in range(6):
            for index in range(length):
                transform_weights(g + 6 * y * 256 + index, 256)
        for x in range(36):
            memcpy(target + x * count + start, g + x * 256, 2 * length)
        start += length
