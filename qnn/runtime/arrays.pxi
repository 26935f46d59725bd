# Fast descriptions of arrays, from which callers tell whether anything has changed.

cpdef bytes layout_key(cnp.ndarray array):
    """Return what a plan depends on: dtype, shape and strides."""
    cdef cnp.npy_intp key[1 + 2 * 64]  # NumPy's limit is 64 dimensions
    cdef int rank = cnp.PyArray_NDIM(array)
    key[0] = 2 * cnp.PyArray_TYPE(array) + cnp.PyArray_ISNOTSWAPPED(array)
    if rank:  # a scalar's shape is a null pointer
        memcpy(key + 1, cnp.PyArray_DIMS(array), rank * sizeof(cnp.npy_intp))
        memcpy(key + 1 + rank, cnp.PyArray_STRIDES(array), rank * sizeof(cnp.npy_intp))
    return PyBytes_FromStringAndSize(<char*>key, (1 + 2 * rank) * sizeof(cnp.npy_intp))


cpdef tuple describe(tuple inputs, out):
    """Return the plan key and the arrays of operands that are arrays or have QTensor's fields.

    The key is None if one is something else.
    """
    key, arrays = [out is None], []
    try:
        for tensor in inputs if out is None else (*inputs, out):
            if not cnp.PyArray_Check(tensor):
                key += (tensor.scale, tensor.zero_point) if tensor.axis is None else (None,)
                tensor = tensor.values
            key.append(layout_key(<cnp.ndarray?>tensor))
            arrays.append(tensor)
    except (AttributeError, TypeError):
        return None, ()
    return tuple(key), tuple(arrays)


cdef tuple with_settings(tuple key, tuple arrays, tuple settings):
    return key + tuple([arrays[index].tobytes() for index in settings]) if settings else key


def program_key(tuple arrays, tuple settings):
    """Return all that a plan depends on: every layout, and the values of the `settings`."""
    return with_settings(describe(arrays, None)[0], arrays, settings)


cpdef bytes locate(tuple arrays):
    """Return each array's address and size, and whether it may be written."""
    cdef cnp.ndarray array
    cdef cnp.npy_intp* place
    cdef bytes places = PyBytes_FromStringAndSize(NULL, 2 * len(arrays) * sizeof(cnp.npy_intp))
    place = <cnp.npy_intp*><char*>places
    for array in arrays:
        place[0] = <cnp.npy_intp>cnp.PyArray_DATA(array)
        place[1] = 2 * cnp.PyArray_NBYTES(array) + cnp.PyArray_ISWRITEABLE(array)
        place += 2
    return places


def any_view_of(cnp.ndarray owner, tuple arrays):
    """Whether one of `arrays` lies in the memory of `owner`, which is a whole allocation."""
    cdef cnp.ndarray array
    cdef uintptr_t start = <uintptr_t>cnp.PyArray_DATA(owner)
    for array in arrays:
        if start <= <uintptr_t>cnp.PyArray_DATA(array) < start + cnp.PyArray_NBYTES(owner):
            return True
    return False
