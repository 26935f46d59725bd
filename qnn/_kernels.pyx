# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: initializedcheck=False, auto_pickle=False, freethreading_compatible=True
"""The loops around the register tiles, and the runner that strings them into one call.

Nothing here validates its arguments: the Python layers above have done so.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.object cimport Py_EQ, Py_GE, Py_GT, Py_LE, Py_LT, Py_TYPE
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uintptr_t
from libc.string cimport memcpy, memmove, memset

import numpy as np

from qnn.errors import ModelError

cnp.import_array()

include "kernels/isa/tiles.pxi"
include "kernels/isa/float_tiles.pxi"
include "kernels/attention/contract.pxi"
include "kernels/isa/kernels.pxi"
include "kernels/isa/isa.pxi"
include "runtime/tape.pxi"
include "runtime/float_mode.pxi"
include "runtime/step.pxi"
include "runtime/loop.pxi"
include "runtime/team_timing.pxi"
include "runtime/program.pxi"
include "runtime/template.pxi"
include "runtime/arrays.pxi"
include "runtime/calling.pxi"
include "runtime/allocator.pxi"
include "kernels/rows/rows.pxi"
include "kernels/copies/copies.pxi"
include "kernels/copies/gather.pxi"
include "kernels/rows/pixels.pxi"
include "kernels/matrix/packing.pxi"
include "kernels/matrix/panels.pxi"
include "kernels/matrix/direct.pxi"
include "kernels/dynamic/ranges.pxi"
include "kernels/dynamic/product.pxi"
include "kernels/matrix/floating.pxi"
include "kernels/winograd/winograd.pxi"
include "kernels/winograd/floating.pxi"
include "kernels/depthwise/depthwise.pxi"
include "kernels/depthwise/floating.pxi"
include "kernels/pooling/pooling.pxi"
include "kernels/resize/resize.pxi"
include "kernels/resize/frames.pxi"
include "kernels/recurrent/recurrent.pxi"
include "kernels/attention/attention.pxi"
include "kernels/reductions/reductions.pxi"
include "kernels/reductions/lines.pxi"
