# The steady-state calls of models and operators, in which each Python frame would show.

from cpython.dict cimport PyDict_SetItem


cdef class ModelCall:
    """The base of Model, which supplies `_first_call` and `_wrapped`."""

    cdef public object _shortcuts
    cdef public tuple _settings
    cdef public int _threads
    cdef public bint _wraps

    def __call__(self, *inputs):
        cdef tuple arrays, results
        if len(inputs) == 1 and cnp.PyArray_Check(inputs[0]):  # what `describe` would give
            key, arrays = (True, layout_key(inputs[0])), inputs
        else:
            key, arrays = describe(inputs, None)
        if self._settings and len(arrays) > max(self._settings):
            key = with_settings(key, arrays, self._settings)
        program = (<dict>self._shortcuts).get(key)
        if program is None:
            results = self._first_call(inputs, key, arrays)
        elif isinstance(program, Program):
            results = (<Program>program).allocate_outputs()
            (<Program>program).run(arrays + results, self._threads)
        else:
            results = program(arrays, self._threads)
        if self._wraps:
            results = self._wrapped(results)
        return results[0] if len(results) == 1 else results


cdef class NamedCall:
    """The base of Names, which supplies `_as_dict` and `_refuse`."""

    cdef public list _spellings  # the names of the inputs, those of the outputs, and their others
    cdef public type _results_type

    def run(self, call, inputs):
        cdef list order, keys
        cdef dict other_names
        cdef Py_ssize_t index
        if type(inputs) is not dict:
            inputs = self._as_dict(inputs)
        for order, keys, other_names in self._spellings:
            arguments = [(<dict>inputs)[name] for name in order if name in <dict>inputs]
            if len(<dict>inputs) == len(arguments) == len(order):
                break
        else:
            self._refuse(inputs)
        values = call(*arguments)
        named = self._results_type.__new__(self._results_type) if other_names else {}
        if other_names:
            named.other_names = other_names
        for index in range(len(keys)):
            PyDict_SetItem(named, keys[index], values if len(keys) == 1 else values[index])
        return named


cdef class OperatorCall:
    """The base of Operator, which supplies `_first_call` and `_check_memory`."""

    def __call__(self, *inputs, out=None):
        key, arrays = describe(inputs, out)
        program = (<dict>self._plans).get(key)
        if program is None:
            return self._first_call(inputs, out, key, arrays)
        return call_program(self, program, key, arrays, out)


cpdef call_program(operator, Program program, key, tuple arrays, out):
    """Finish `operator(x, out=out)` with the plan for `key`."""
    if out is None:
        arrays += program.allocate_outputs()
    cdef tuple state = (key, locate(arrays))
    count_setup(operator, state, operator._last_call, arrays, out)
    operator._last_call = state
    program.run(arrays)
    return wrap_result(operator._tensor_type, arrays[len(arrays) - 1], program, out)


cpdef count_setup(operator, tuple state, tuple last, tuple arrays, out):
    """Count how a setup ended, from its (key, places) and the last. A new `out` is checked."""
    if state == last:
        operator.stats.skipped += 1
        return
    if out is not None:
        operator._check_memory(arrays[len(arrays) - 1], arrays[:len(arrays) - 1])
    if state[0] == last[0]:
        operator.stats.rebound += 1
    else:
        operator.stats.planned += 1


cpdef wrap_result(tensor_type, values, Program program, out):
    """Return `values` as a `tensor_type` with the quantization of the program's result, if any."""
    if out is not None and isinstance(out, tensor_type):
        return out
    result = program.template.results[0]
    scale = result.scale
    if scale is None:
        return values
    tensor = tensor_type.__new__(tensor_type)
    tensor.values, tensor.axis = values, None
    tensor.scale, tensor.zero_point = scale, result.zero_point
    return tensor
