# A NumPy data allocator (NEP 49) that keeps freed blocks for later arrays of the same size.

cimport cython
from cpython.object cimport PyObject
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport strcpy

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object)

cdef extern from "Python.h":
    void* PyCapsule_GetPointer(PyObject*, const char*)
    object PyCapsule_New(void*, const char*, void (*)(PyObject*) noexcept)

cdef enum:
    MAX_IDLE_BLOCKS = 512  # bounds the search, which is linear

cdef struct Header:  # lies just before a block, since NumPy does not tell `realloc` the old size
    void* allocation
    size_t size

cdef struct IdleBlock:
    size_t size
    uint8_t* data

cdef struct PoolCounts:
    size_t hits, misses, cached_bytes, live_bytes, peak_bytes

cdef struct BlockPool:
    PyDataMem_Handler handler
    PoolCounts counts
    size_t max_bytes
    int idle_count
    IdleBlock idle[MAX_IDLE_BLOCKS]  # in the order in which they were freed

# NumPy may allocate without the GIL. One lock serves all pools, so that a fork can wait for it.
cdef pthread_mutex_t pool_lock


cdef void lock_pools() noexcept nogil:
    pthread_mutex_lock(&pool_lock)


cdef void unlock_pools() noexcept nogil:
    pthread_mutex_unlock(&pool_lock)


pthread_mutex_init(&pool_lock, NULL)
pthread_atfork(lock_pools, unlock_pools, unlock_pools)


cdef inline Header* header_of(void* data) noexcept nogil:
    return <Header*>data - 1


cdef uint8_t* take_idle(BlockPool* pool, int index) noexcept nogil:
    cdef IdleBlock block = pool.idle[index]
    pool.idle_count -= 1
    pool.counts.cached_bytes -= block.size
    memmove(pool.idle + index, pool.idle + index + 1, (pool.idle_count - index) * sizeof(IdleBlock))
    return block.data


cdef void evict(BlockPool* pool, size_t most_bytes, int most_blocks) noexcept nogil:
    while pool.counts.cached_bytes > most_bytes or pool.idle_count > most_blocks:
        free(header_of(take_idle(pool, 0)).allocation)


cdef uint8_t* new_block(size_t size, bint zeroed) noexcept nogil:
    cdef size_t total = size + sizeof(Header) + CACHE_LINE
    cdef uint8_t* allocation = <uint8_t*>(calloc(total, 1) if zeroed else malloc(total))
    if not allocation:
        return NULL
    cdef uint8_t* data = allocation + sizeof(Header)
    data += -<uintptr_t>data & (CACHE_LINE - 1)
    header_of(data)[0] = Header(allocation, size)
    return data


cdef void* take_block(BlockPool* pool, size_t size, bint zeroed) noexcept nogil:
    """Prefer the lowest address. Unlike the block freed last, it does not depend on the order of
    earlier frees, so a loop that starts with the same idle blocks gets the same addresses.
    """
    cdef int index, lowest = -1
    cdef uint8_t* data
    lock_pools()
    for index in range(pool.idle_count):
        if pool.idle[index].size == size:
            if lowest < 0 or pool.idle[index].data < pool.idle[lowest].data:
                lowest = index
    if lowest >= 0:
        data = take_idle(pool, lowest)
        pool.counts.hits += 1
    else:
        data = new_block(size, zeroed)
        if not data:
            evict(pool, 0, 0)
            data = new_block(size, zeroed)
        pool.counts.misses += 1
    if data:
        pool.counts.live_bytes += size
    pool.counts.peak_bytes = max(
        pool.counts.peak_bytes, pool.counts.live_bytes + pool.counts.cached_bytes)
    unlock_pools()
    if zeroed and lowest >= 0:
        memset(data, 0, size)
    return data


cdef void* pool_malloc(void* pool, size_t size) noexcept nogil:
    return take_block(<BlockPool*>pool, size, False)


cdef void* pool_calloc(void* pool, size_t count, size_t itemsize) noexcept nogil:
    return take_block(<BlockPool*>pool, count * itemsize, True)  # NumPy has ruled out overflow


cdef void pool_free(void* context, void* data, size_t size) noexcept nogil:
    if not data:
        return
    cdef BlockPool* pool = <BlockPool*>context
    size = header_of(data).size
    lock_pools()
    pool.counts.live_bytes -= size
    if 0 < size <= pool.max_bytes:
        evict(pool, pool.max_bytes - size, MAX_IDLE_BLOCKS - 1)
        pool.idle[pool.idle_count] = IdleBlock(size, <uint8_t*>data)
        pool.idle_count += 1
        pool.counts.cached_bytes += size
    else:
        free(header_of(data).allocation)
    unlock_pools()


cdef void* pool_realloc(void* pool, void* data, size_t size) noexcept nogil:
    cdef void* moved = pool_malloc(pool, size)
    if moved and data:
        memcpy(moved, data, min(size, header_of(data).size))
        pool_free(pool, data, 0)
    return moved


cdef void destroy_pool(PyObject* capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, "mem_handler"))


@cython.no_gc  # the collector would drop the capsule before __dealloc__ reads the pool
cdef class MemoryPool:
    """The capsule owns the pool, and each array the capsule, so arrays may outlive this object."""

    cdef BlockPool* pool
    cdef readonly object handler

    def __cinit__(self, size_t max_bytes):
        self.pool = <BlockPool*>calloc(1, sizeof(BlockPool))
        if not self.pool:
            raise MemoryError
        self.pool.max_bytes, self.pool.handler.version = max_bytes, 1
        strcpy(self.pool.handler.name, "qnn.CachingAllocator")
        self.pool.handler.allocator = PyDataMemAllocator(
            self.pool, pool_malloc, pool_calloc, pool_realloc, pool_free)
        self.handler = PyCapsule_New(self.pool, "mem_handler", destroy_pool)

    def __dealloc__(self):
        if self.pool:
            self.trim(0)

    cdef void trim(self, size_t max_bytes) noexcept:
        lock_pools()
        self.pool.max_bytes = max_bytes
        evict(self.pool, 0, 0)
        unlock_pools()

    def release(self):
        self.trim(self.pool.max_bytes)

    def counts(self):
        lock_pools()
        cdef PoolCounts counts = self.pool.counts
        unlock_pools()
        return counts


def set_memory_handler(handler):
    """Make NumPy use a handler in the current context, and return the one before."""
    return PyDataMem_SetHandler(handler)
