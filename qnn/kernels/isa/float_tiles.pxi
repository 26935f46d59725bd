# Declarations of isa/float_tiles.h, which says what each field means.

cdef extern from "kernels/isa/float_tiles.h" nogil:
    enum:
        QNN_FLOAT_PANEL, QNN_MOST_STREAMS

    ctypedef struct qnn_streams:
        uintptr_t next[QNN_MOST_STREAMS]
        uintptr_t end[QNN_MOST_STREAMS]
        ptrdiff_t count, columns, current, pace

    ctypedef struct qnn_bounds:
        float low, high

    ctypedef struct qnn_float_gemm_args:
        const uint8_t* input
        uint8_t* output
        const ptrdiff_t* input_rows
        const ptrdiff_t* output_rows
        ptrdiff_t rows, columns
        const ptrdiff_t* run_offsets
        ptrdiff_t run_count, run_length
        uint32_t zero_runs
        const uint8_t* weights
        ptrdiff_t depth, first_input, weight_stride
        const float* bias
        const qnn_bounds* bounds
        const uint8_t* addend
        ptrdiff_t addend_stride, addend_columns
        const float* slopes
        bint prefetches
        qnn_streams* streams

    ctypedef struct qnn_float_gemm_kernel:
        void (*run)(const qnn_float_gemm_args*) noexcept nogil
        int rows, columns, lanes

    ctypedef struct qnn_axis:
        ptrdiff_t size, taps, stride, dilation, before, pitch

    ctypedef struct qnn_kernel_row:
        ptrdiff_t input, weights

    ctypedef struct qnn_float_depthwise_args:
        const uint8_t* input
        uint8_t* output
        ptrdiff_t first, pixels, channels, output_pitch
        qnn_axis columns
        const qnn_kernel_row* rows
        ptrdiff_t row_count
        const uint8_t* weights
        ptrdiff_t vector_bytes
        const float* bias
        qnn_bounds bounds

    ctypedef struct qnn_winograd_finish:
        const float* bias
        qnn_bounds bounds
        const uint8_t* input
        const ptrdiff_t* pixels
        const uint8_t* weights
        ptrdiff_t depth
        ptrdiff_t weight_strides[4]

    ctypedef struct qnn_cell:
        ptrdiff_t units
        float clip, cell_clip, slope, middle
        bint rectifies

    ctypedef struct qnn_taps:
        const ptrdiff_t* starts
        const float* weights
        ptrdiff_t count

    ctypedef struct qnn_float_layers:
        qnn_float_gemm_kernel gemm
        void (*depthwise)(const qnn_float_depthwise_args*) noexcept nogil
        void (*winograd_input)(
            uint8_t*, ptrdiff_t, const uint8_t*, const ptrdiff_t*, ptrdiff_t) noexcept nogil
        void (*winograd_output)(
            uint8_t*, const qnn_window*, const uint8_t*, ptrdiff_t,
            const qnn_winograd_finish*) noexcept nogil
        void (*max_window)(uint8_t*, const uint8_t*, const qnn_window*) noexcept nogil
        void (*average_window)(uint8_t*, const uint8_t*, const qnn_window*, float) noexcept nogil
        void (*blend_pixels)(
            uint8_t*, const uint8_t*, const qnn_blend*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*blend_rows)(uint8_t*, const uint8_t*, const uint8_t*, int, ptrdiff_t) noexcept nogil
        void (*filter_rows)(
            float*, const uint8_t*, ptrdiff_t, ptrdiff_t, const qnn_taps*, ptrdiff_t) noexcept nogil
        void (*filter_pixels)(
            int32_t*, const float*, ptrdiff_t, ptrdiff_t, const qnn_taps*) noexcept nogil
        void (*rnn_cell)(float*, const float*, const qnn_cell*) noexcept nogil
        void (*lstm_cell)(float*, float*, const float*, const qnn_cell*) noexcept nogil
        void (*gru_gates)(float*, float*, const float*, const qnn_cell*) noexcept nogil
        void (*gru_update)(float*, const float*, const float*, const qnn_cell*) noexcept nogil
