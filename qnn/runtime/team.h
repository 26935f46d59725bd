// A team of OpenMP threads for the step runner, with single-thread stand-ins where there is none.
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

// The barrier between steps. OpenMP's own makes a system call each time, and shares its spin
// count with idle workers, who should sleep much sooner than a thread that waits for a peer.
typedef struct {
  _Alignas(128) atomic_long arrivals;
} qnn_barrier;

static inline void qnn_barrier_reset(qnn_barrier *barrier) { atomic_init(&barrier->arrivals, 0); }

static inline void qnn_barrier_arrive(qnn_barrier *barrier) {
  atomic_fetch_add_explicit(&barrier->arrivals, 1, memory_order_acq_rel);
}

// Arrive, and return once `expected` arrivals have been counted since the reset.
static inline void qnn_barrier_wait(qnn_barrier *barrier, long expected) {
  qnn_barrier_arrive(barrier);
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

typedef void (*qnn_work)(void *job, int thread, int team);

#ifdef _OPENMP
#define QNN_HAS_OPENMP 1
#include "workers.h"
#else
#define QNN_HAS_OPENMP 0
#define omp_get_max_threads() 1
#define qnn_run_team(team, work, job) work(job, 0, 1)
#define qnn_adopt_openmp(workers_spin)
#define qnn_before_fork()
#define qnn_after_fork_in_child()
#endif
