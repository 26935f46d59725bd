// Who runs a team's work. It is one OpenMP region, whose workers qnn shares with any other user of
// libgomp. But if PyTorch loaded libgomp first, two things can make a crew stand in:
// - Its workers spin for milliseconds whenever they wait. That burns cores between calls, and in
//   one if two threads land on the same core. So qnn never wakes them; but while they spin anyway
//   it gives them its work, since a crew would have to compete with them.
// - It may be too old to end its workers before a fork, and the child would wait for them forever.
#include <omp.h>
#include <time.h>

#include "crew.h"

#ifndef _WIN32
#include <dlfcn.h>
#endif

static bool qnn_workers_spin, qnn_workers_are_lost;

// omp_pause_resource_all of OpenMP 5, or null. Linking to it would make the import fail after
// PyTorch 2.6 or earlier.
static int (*qnn_pause)(int kind);

static void qnn_adopt_openmp(bool workers_spin) {
  // Under OMP_PROC_BIND the caller is held to one core, which a crew would inherit.
  qnn_workers_spin = workers_spin && omp_get_proc_bind() == omp_proc_bind_false;
#ifndef _WIN32            // which has no fork
  Dl_info in_use, found;  // a process may hold two runtimes, of which only the other can pause
  void *pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
  if (pause && dladdr(pause, &found) && dladdr((void *)omp_get_thread_num, &in_use) &&
      found.dli_fbase == in_use.dli_fbase)
    qnn_pause = (int (*)(int))pause;
#endif
}

static void qnn_before_fork(void) {
  // libgomp ends its workers for either kind of pause; LLVM's runtime can crash after a hard one.
  const int soft = 1;
  if (qnn_pause) qnn_pause(soft);
}

static void qnn_after_fork_in_child(void) {
  qnn_workers_are_lost = !qnn_pause;
  qnn_forget_crew();
}

#ifdef __linux__
// What a calling thread knows of its own OpenMP workers.
typedef struct {
  clockid_t clock;  // the CPU time of one; 0 until a region has told
  double left;      // when qnn's last region ended
  double slept;     // how long the caller had been off its core by then
} qnn_watch;

static double qnn_seconds(clockid_t clock) {
  struct timespec time;
  return clock_gettime(clock, &time) ? -1 : time.tv_sec + 1e-9 * time.tv_nsec;
}

static double qnn_time_asleep(void) {
  return omp_get_wtime() - qnn_seconds(CLOCK_THREAD_CPUTIME_ID);
}

static bool qnn_joins_spinning_workers(const qnn_watch *watch) {
  const double longest_spin = 25e-3, nap = 1e-3;
  double used = watch->clock ? qnn_seconds(watch->clock) : -1;
  if (used < 0) return true;  // Only a region tells who they are.
  if (qnn_seconds(watch->clock) == used) return false;
  // They may be spinning after qnn's own region. That must not go on across the caller's naps.
  return omp_get_wtime() - watch->left > longest_spin || qnn_time_asleep() - watch->slept < nap;
}

static void qnn_run_beside_spinners(int team, qnn_work work, void *job) {
  static _Thread_local qnn_watch own;
  qnn_watch *watch = &own;  // by its name, each worker would find its own
  if (!qnn_joins_spinning_workers(watch)) {
    qnn_run_crew(team, work, job);
    return;
  }
#pragma omp parallel num_threads(team)
  {
    if (omp_get_thread_num() == 1) pthread_getcpuclockid(pthread_self(), &watch->clock);
    work(job, omp_get_thread_num(), omp_get_num_threads());
  }
  watch->left = omp_get_wtime(), watch->slept = qnn_time_asleep();
}
#else
#define qnn_run_beside_spinners qnn_run_crew
#endif

static void qnn_run_team(int team, qnn_work work, void *job) {
  if (qnn_workers_are_lost) {
    qnn_run_crew(team, work, job);
  } else if (qnn_workers_spin) {
    qnn_run_beside_spinners(team, work, job);
  } else {
#pragma omp parallel num_threads(team)
    work(job, omp_get_thread_num(), omp_get_num_threads());
  }
}
