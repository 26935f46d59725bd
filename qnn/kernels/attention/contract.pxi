# Declarations of attention/contract.h, which says what each field means.

cdef extern from "kernels/attention/contract.h" nogil:
    ctypedef struct qnn_head:
        float* rows
        ptrdiff_t size, pitch

    ctypedef struct qnn_attention_args:
        qnn_head keys, values
        ptrdiff_t key_count, query_count, first_query
        float* queries
        float* scores
        float* result
        const uint8_t* key_mask
        bint has_pair_mask, is_causal

    ctypedef struct qnn_attention_kernel:
        void (*pack)(qnn_head*, const uint8_t*, ptrdiff_t, ptrdiff_t, float) noexcept nogil
        void (*attend)(const qnn_attention_args*) noexcept nogil
        ptrdiff_t width
