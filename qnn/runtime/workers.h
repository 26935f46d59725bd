// The life of OpenMP's workers. qnn shares one libgomp with whoever else uses it, so that their
// workers never compete. If PyTorch loaded it, it may be old, and its wait policy is not qnn's.
#include <omp.h>

#ifndef _WIN32
#include <dlfcn.h>
#endif

// omp_pause_resource_all of OpenMP 5, or null. Linking to it would make the import fail after
// PyTorch 2.6 or earlier.
static int (*qnn_pause)(int kind);
// libgomp ends its workers for either kind of pause; LLVM's runtime can crash after a hard one.
enum { QNN_SOFT_PAUSE = 1 };
static bool qnn_workers_spin;  // for milliseconds after each region

// Each calling thread has workers of its own, and so a record of its own.
static _Thread_local struct {
  double end;                // of the last region
  unsigned calls, earlier;   // regions in this burst, and in the one before
  bool left_behind_by_fork;  // libgomp still counts on workers that only the parent has
} qnn_workers;

static void qnn_adopt_openmp(bool workers_spin) {
  qnn_workers_spin = workers_spin;
#ifndef _WIN32            // which has no fork, and where libgomp is qnn's alone
  Dl_info in_use, found;  // a process may hold two runtimes, of which only the other can pause
  void *pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
  if (pause && dladdr(pause, &found) && dladdr((void *)omp_get_thread_num, &in_use) &&
      found.dli_fbase == in_use.dli_fbase)
    qnn_pause = (int (*)(int))pause;
#endif
}

static void qnn_before_fork(void) {
  if (qnn_pause) qnn_pause(QNN_SOFT_PAUSE);
}

static void qnn_after_fork_in_child(void) { qnn_workers.left_behind_by_fork = !qnn_pause; }

// Whether a pause is likely after the region that starts now. Starting workers anew costs about a
// fiftieth of their spinning, so in doubt it is: in short bursts, and where the last one ended.
static bool qnn_expects_pause(void) {
  const double longest_gap = 1e-3;
  const unsigned long_burst = 6;
  if (omp_get_wtime() - qnn_workers.end > longest_gap)
    qnn_workers.earlier = qnn_workers.calls, qnn_workers.calls = 0;
  unsigned calls = ++qnn_workers.calls, earlier = qnn_workers.earlier;
  return calls == earlier || (calls < long_burst && earlier < long_burst);
}

static void qnn_region(int team, qnn_work work, void *job) {
#pragma omp parallel num_threads(team)
  work(job, omp_get_thread_num(), omp_get_num_threads());
}

static void qnn_run_team(int team, qnn_work work, void *job) {
  bool dismiss = qnn_workers_spin && qnn_expects_pause();
  if (!qnn_pause && (dismiss || qnn_workers.left_behind_by_fork)) {
    // For a nested region libgomp starts new threads, and ends them with it.
#pragma omp parallel num_threads(1)
    qnn_region(team, work, job);
  } else {
    qnn_region(team, work, job);
    if (dismiss) qnn_pause(QNN_SOFT_PAUSE);
  }
  if (qnn_workers_spin) qnn_workers.end = omp_get_wtime();
}
