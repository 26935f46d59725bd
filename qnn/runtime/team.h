// What the step runner needs of OpenMP, with single-thread stand-ins where there is none.
#include <sched.h>
#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#define QNN_HAS_OPENMP 1
// libgomp ends its workers for either kind of pause; LLVM's runtime can crash after a hard one.
#define qnn_release_workers() omp_pause_resource_all(omp_pause_soft)
#else
#define QNN_HAS_OPENMP 0
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#define omp_get_max_threads() 1
#define qnn_release_workers() 0
#endif

// The barrier between steps. OpenMP's own makes a system call each time, and shares its spin
// count with idle workers, who should sleep much sooner than a thread that waits for a peer.
typedef struct {
  _Alignas(128) atomic_long arrivals;
} qnn_barrier;

static inline void qnn_barrier_reset(qnn_barrier *barrier) { atomic_init(&barrier->arrivals, 0); }

// Return once `expected` arrivals have been counted since the reset.
static inline void qnn_barrier_wait(qnn_barrier *barrier, long expected) {
  atomic_fetch_add_explicit(&barrier->arrivals, 1, memory_order_acq_rel);
  for (int spins = 0; atomic_load_explicit(&barrier->arrivals, memory_order_acquire) < expected;) {
    if (spins == 200) {
      sched_yield();  // the peer may be waiting for this very core
      continue;
    }
    spins++;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
}

// Hands out the numbers of a thread's pieces of work: to itself, and to any peer that has finished.
typedef atomic_long qnn_tickets;
#define qnn_tickets_reset(tickets) atomic_store_explicit(tickets, 0, memory_order_relaxed)
#define qnn_tickets_take(tickets) atomic_fetch_add_explicit(tickets, 1, memory_order_relaxed)
