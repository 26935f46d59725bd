// A crew of plain threads, for the calls that OpenMP's workers are unfit for (see workers.h).
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct {
  qnn_work work;
  void *job;
  int team;
  qnn_barrier done;
} qnn_order;

typedef struct qnn_worker {
  _Atomic(qnn_order *) order;
  int thread;
  struct qnn_worker *next;
  pthread_mutex_t lock;
  pthread_cond_t called;
} qnn_worker;

// All calling threads borrow from one crew, which grows to the most that were needed at once.
static qnn_worker *qnn_idle_crew;
static pthread_mutex_t qnn_crew_lock = PTHREAD_MUTEX_INITIALIZER;

static void *qnn_serve(void *argument) {
  const double patience = 200e-6;  // seconds; bridges only calls that follow each other at once
  for (qnn_worker *self = argument;;) {
    for (double end = omp_get_wtime() + patience; !self->order && omp_get_wtime() < end;)
      sched_yield();
    pthread_mutex_lock(&self->lock);
    while (!self->order) pthread_cond_wait(&self->called, &self->lock);
    pthread_mutex_unlock(&self->lock);
    qnn_order *order = atomic_exchange(&self->order, NULL);
    order->work(order->job, self->thread, order->team);
    qnn_barrier_arrive(&order->done);  // the order ends with the last arrival
  }
  return NULL;
}

// Return an idle worker or a new one, or null if the system refuses it. The crew must be locked.
static qnn_worker *qnn_hire(void) {
  qnn_worker *worker = qnn_idle_crew;
  if (worker) {
    qnn_idle_crew = worker->next;
    return worker;
  }
  if (!(worker = malloc(sizeof *worker))) return NULL;
  *worker = (qnn_worker){.lock = PTHREAD_MUTEX_INITIALIZER, .called = PTHREAD_COND_INITIALIZER};
  pthread_t thread;
  if (pthread_create(&thread, NULL, qnn_serve, worker) == 0) return worker;
  free(worker);
  return NULL;
}

static void qnn_run_crew(int team, qnn_work work, void *job) {
  qnn_order order = {work, job, .team = 1};
  qnn_worker *hired[team];
  pthread_mutex_lock(&qnn_crew_lock);
  while (order.team < team && order.team < omp_get_thread_limit() &&
         (hired[order.team] = qnn_hire()))
    order.team++;
  pthread_mutex_unlock(&qnn_crew_lock);
  for (int thread = 1; thread < order.team; thread++) {
    pthread_mutex_lock(&hired[thread]->lock);
    hired[thread]->thread = thread;
    hired[thread]->order = &order;
    pthread_mutex_unlock(&hired[thread]->lock);
    pthread_cond_signal(&hired[thread]->called);
  }
  work(job, 0, order.team);
  qnn_barrier_wait(&order.done, order.team);
  pthread_mutex_lock(&qnn_crew_lock);
  // In reverse, so that the next call gives each worker the share that is in its cache.
  for (int thread = order.team - 1; thread > 0; thread--)
    hired[thread]->next = qnn_idle_crew, qnn_idle_crew = hired[thread];
  pthread_mutex_unlock(&qnn_crew_lock);
}

static void qnn_forget_crew(void) {
  qnn_idle_crew = NULL;
  pthread_mutex_init(&qnn_crew_lock, NULL);
}
