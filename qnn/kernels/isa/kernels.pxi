# What the steps use of kernels.h, which says what each field means. Row kernels go by their names.

cdef extern from "kernels/isa/kernels.h" nogil:
    enum:
        QNN_MAX_INSTRUCTION_SETS, QNN_SPARE_BYTES

    ctypedef struct qnn_average:
        int64_t bias
        float multiplier
        qnn_output_range range

    ctypedef void (*qnn_row_kernel)(
        uint8_t*, const uint8_t*, const uint8_t*, ptrdiff_t, const void*) noexcept nogil

    ctypedef struct qnn_affine:
        float scale
        uint8_t zero_point, flip

    ctypedef struct qnn_row_details:
        const uint8_t* bias
        float epsilon
        ptrdiff_t divisor, kept, rows, stride

    ctypedef void (*qnn_transpose)(
        uint8_t*, ptrdiff_t, const uint8_t*, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil

    ctypedef enum qnn_scaling:
        QNN_UNSCALED, QNN_SCALED_IN_TURN, QNN_SCALED_AT_ONCE

    ctypedef struct qnn_scaling_args:
        qnn_scaling scaling
        uint8_t* sums
        ptrdiff_t pitch, rows, columns, range_step
        const uint8_t* zero_points
        const uint8_t* input_scales
        int centre
        const int32_t* weight_sums
        const float* weight_scales
        const float* bias

    ctypedef struct qnn_kernels:
        qnn_gemm_kernel* gemm
        qnn_depthwise_kernel* depthwise
        qnn_float_layers floats
        qnn_attention_kernel attention
        void (*winograd_input)(
            uint8_t*, ptrdiff_t, const uint8_t*, const ptrdiff_t*, ptrdiff_t) noexcept nogil
        void (*winograd_output)(
            uint8_t*, const qnn_window*, const uint8_t*, ptrdiff_t,
            const qnn_requantization*) noexcept nogil
        void (*max_window)(uint8_t*, const uint8_t*, const qnn_window*) noexcept nogil
        void (*average_window)(
            uint8_t*, const uint8_t*, const qnn_window*, const qnn_average*) noexcept nogil
        void (*copy_runs)(
            uint8_t*, ptrdiff_t, const uint8_t*, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*fill_runs)(
            uint8_t*, const uint8_t*, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        qnn_transpose transpose, transpose_words
        void (*interleave)(
            uint8_t*, const uint8_t*, ptrdiff_t, const uint8_t*, ptrdiff_t, ptrdiff_t,
            ptrdiff_t, int) noexcept nogil
        void (*blend_pixels)(
            int16_t*, const uint8_t*, const qnn_blend*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*blend_rows)(
            uint8_t*, const int16_t*, const int16_t*, int, ptrdiff_t,
            const qnn_average*) noexcept nogil
        void (*arg_max)(int64_t*, const uint8_t*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*float_range)(float*, const uint8_t*, ptrdiff_t) noexcept nogil
        void (*scale_sums)(const qnn_scaling_args*) noexcept nogil
        qnn_row_kernel widen, lookup, quantize

    ctypedef struct qnn_instruction_set:
        const char* name
        const qnn_kernels* kernels
        bint supported

    int qnn_instruction_sets(qnn_instruction_set*)
    void qnn_complete_kernels(qnn_kernels* complete, const qnn_instruction_set* found)
    qnn_row_kernel qnn_find_row_kernel(const qnn_kernels*, const char*, const char**)
