# The passes over weights that are too slow in NumPy. All arrays but `values` are contiguous.

def centre_weights(cnp.ndarray values, cnp.ndarray zero_points):
    """Return (out, taps, in) 8-bit `values` of any strides, less int16 zero points, as int16."""
    cdef ptrdiff_t outputs = values.shape[0], taps = values.shape[1], inputs = values.shape[2]
    cdef cnp.ndarray centred = np.empty((outputs, taps, inputs), np.int16)
    cdef int16_t* target = <int16_t*>cnp.PyArray_DATA(centred)
    cdef const uint8_t* source
    cdef uint8_t flip = 128 if values.dtype == np.int8 else 0
    cdef ptrdiff_t channel, tap, index, stride = values.strides[2]
    cdef int16_t centre
    for channel in range(outputs):
        centre = (<int16_t*>cnp.PyArray_DATA(zero_points))[channel] + flip
        for tap in range(taps):
            source = <uint8_t*>cnp.PyArray_GETPTR3(values, channel, tap, 0)
            for index in range(inputs):
                target[index] = (source[index * stride] ^ flip) - centre
            target += inputs
    return centred


ctypedef fused weight_t:
    int8_t
    int16_t


cdef void add_up(const weight_t* weights, ptrdiff_t count, int64_t* total,
                 int64_t* magnitude) noexcept nogil:
    cdef int16_t weight, partial_total, partial_magnitude
    cdef ptrdiff_t index
    while count > 0:
        partial_total = partial_magnitude = 0
        for index in range(min(count, 128)):  # 128 * 255 fits int16
            weight = weights[index]
            partial_total += weight
            partial_magnitude += max(weight, <int16_t>-weight)
        total[0] += partial_total
        magnitude[0] += partial_magnitude
        weights, count = weights + 128, count - 128


def weight_sums(cnp.ndarray matrix):
    """Return the sum and the sum of magnitudes of each row of an int8 or int16 matrix."""
    cdef ptrdiff_t rows = matrix.shape[0], length = matrix.shape[1], row
    cdef cnp.ndarray sums = np.zeros((2, rows), np.int64)
    cdef int64_t* totals = <int64_t*>cnp.PyArray_DATA(sums)
    cdef void* weights
    for row in range(rows):
        weights = cnp.PyArray_GETPTR2(matrix, row, 0)
        if cnp.PyArray_ITEMSIZE(matrix) == 1:
            add_up(<int8_t*>weights, length, totals + row, totals + rows + row)
        else:
            add_up(<int16_t*>weights, length, totals + row, totals + rows + row)
    return sums


def interleave(cnp.ndarray rows, ptrdiff_t group_bytes, cnp.ndarray panel):
    """Write the first group of each row, then the second of each, and so on."""
    cdef const uint8_t* source = <uint8_t*>cnp.PyArray_DATA(rows)
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(panel)
    cdef ptrdiff_t count = rows.shape[0], pitch = cnp.PyArray_NBYTES(rows) // count, group, row
    for group in range(pitch // group_bytes):
        for row in range(count):
            if group_bytes == 4:  # the usual size, as a constant, saves a call
                memcpy(target, source + row * pitch, 4)
            else:
                memcpy(target, source + row * pitch, group_bytes)
            target += group_bytes
        source += group_bytes


def peel_bytes(cnp.ndarray rest, int pair_limit):
    """Return as much of an int16 array as a byte tile can take, and leave the rest in place.

    Neighbours in memory form the pairs that `pair_limit` speaks of.
    """
    cdef cnp.ndarray peeled = np.empty_like(rest, np.int8)
    cdef int16_t* source = <int16_t*>cnp.PyArray_DATA(rest)
    cdef int8_t* target = <int8_t*>cnp.PyArray_DATA(peeled)
    cdef int16_t first, second, limit = pair_limit or 256
    cdef ptrdiff_t index
    for index in range(cnp.PyArray_SIZE(rest) // 2):
        first = min(max(source[2 * index], <int16_t>-128), <int16_t>127)
        second = min(max(source[2 * index + 1], <int16_t>-128), <int16_t>127)
        # Weights of opposite signs cannot exceed the limit together.
        second = min(max(second, <int16_t>(-limit - first)), <int16_t>(limit - first))
        target[2 * index], target[2 * index + 1] = first, second
        source[2 * index] -= first
        source[2 * index + 1] -= second
    return peeled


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
