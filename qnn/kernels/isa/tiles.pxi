# Declarations of isa/tiles.h, which says what each field means.

cdef extern from "kernels/isa/tiles.h" nogil:
    enum:
        QNN_BYTES, QNN_WORDS, QNN_SMALL_BYTES, QNN_ELEMENTS, QNN_SPAN_BYTES, QNN_WINOGRAD_CHANNELS
        QNN_SPLIT_SLACK, QNN_SPLIT_GROWTH, QNN_SPLIT_ROW_BYTES

    ctypedef struct qnn_output_range:
        uint8_t zero_point, low, high

    ctypedef enum qnn_result:
        QNN_TO_SUMS, QNN_TO_FLOATS, QNN_TO_BYTES, QNN_TO_RECTIFIED

    ptrdiff_t result_bytes(qnn_result)

    ctypedef struct qnn_requantization:
        qnn_result result
        const int32_t* bias
        const float* multiplier
        qnn_output_range range

    ctypedef struct qnn_split:
        uint8_t* memory
        ptrdiff_t first_row, run_bytes
        uint8_t centre, weight_offset
        int16_t limit
        const uint8_t* centres
        ptrdiff_t centre_step

    ctypedef struct qnn_gemm_args:
        const uint8_t* input
        uint8_t* output
        const ptrdiff_t* input_rows
        const ptrdiff_t* output_rows
        ptrdiff_t rows, columns
        const ptrdiff_t* run_offsets
        ptrdiff_t run_count, run_bytes
        uint32_t zero_runs
        ptrdiff_t paired_bytes
        qnn_split split
        const uint8_t* weights
        const ptrdiff_t* patch_starts
        const ptrdiff_t* patch_offsets
        const uint8_t* next_weights
        ptrdiff_t next_bytes
        qnn_requantization requantization

    ctypedef struct qnn_gemm_kernel:
        void (*run)(const qnn_gemm_args*) noexcept nogil
        int rows, columns, lanes, depth, centre, multiply_adds_per_cycle
        bint joins_groups, joins_panels, rectifies
        bint (*has_spare_adders)() noexcept nogil
        void (*split)(const qnn_gemm_args*) noexcept nogil

    ctypedef struct qnn_tap:
        ptrdiff_t offset, begin, end

    ctypedef struct qnn_depthwise_args:
        const uint8_t* input
        uint8_t* output
        ptrdiff_t input_pitch, output_pitch, first_row, input_rows, rows
        ptrdiff_t length, period, input_period
        const qnn_tap* taps
        ptrdiff_t tap_count, groups, inner_begin, inner_end
        uint8_t padding
        int height, stride
        const uint8_t* weights
        qnn_requantization requantization

    ctypedef struct qnn_depthwise_kernel:
        void (*run)(const qnn_depthwise_args*) noexcept nogil
        int width, lanes, depth, centre
        bint rectifies

    ctypedef struct qnn_window:
        ptrdiff_t rows, columns, channels, row_stride, column_stride

    ctypedef struct qnn_blend:
        ptrdiff_t first, second, weight
