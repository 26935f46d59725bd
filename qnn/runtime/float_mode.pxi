# Another library may have set a thread to flush subnormals or to round in another direction.

cdef extern from * nogil:
    """
    #if defined(__x86_64__)
    #define QNN_STANDARD_FLOATS 0x1f80
    #define QNN_FLOAT_FLAGS 0x3f  // which record exceptions, and change no result
    #define qnn_float_mode __builtin_ia32_stmxcsr
    #define qnn_set_float_mode __builtin_ia32_ldmxcsr
    #elif defined(__aarch64__)
    #define QNN_STANDARD_FLOATS 0
    #define QNN_FLOAT_FLAGS 0
    static inline size_t qnn_float_mode(void) {
      size_t mode;
      __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
      return mode;
    }
    #define qnn_set_float_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((size_t)(mode)))
    #else
    #include <fenv.h>
    #define QNN_STANDARD_FLOATS FE_TONEAREST
    #define QNN_FLOAT_FLAGS 0
    #define qnn_float_mode fegetround
    #define qnn_set_float_mode fesetround
    #endif
    """
    const size_t QNN_STANDARD_FLOATS, QNN_FLOAT_FLAGS
    size_t qnn_float_mode()
    void qnn_set_float_mode(size_t)


cdef inline size_t swap_float_mode(size_t mode) noexcept nogil:
    cdef size_t old = qnn_float_mode()
    if (old ^ mode) & ~QNN_FLOAT_FLAGS:
        qnn_set_float_mode(mode)
    return old


cdef class StandardFloats:
    """Within `with`, this thread computes as a program does: for the constants of steps."""

    cdef size_t outer

    def __enter__(self):
        self.outer = swap_float_mode(QNN_STANDARD_FLOATS)

    def __exit__(self, *exception):
        swap_float_mode(self.outer)
