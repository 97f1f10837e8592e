// A server in which one call in 1,000 takes 3 ms. The argument says how.
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/sdt.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
#define SLOW_NS 3000000

static const char *mode;
static volatile long sink;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t wanted, held;
static jmp_buf out;

static int is(const char *name) { return strcmp(mode, name) == 0; }

static long now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void nap(long ns) { nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL); }

// Both take CPU time, so that a busy machine makes a call longer and never shorter.
KEEP void parse(void) {
  for (int i = 0; i < 2000; i++) sink += i;
}

KEEP void rebuild_index(long ns) {
  for (long end = now(CLOCK_THREAD_CPUTIME_ID) + ns; now(CLOCK_THREAD_CPUTIME_ID) < end;)
    for (int i = 0; i < 20000; i++) sink += i;
}

KEEP void take_lock(void) {
  pthread_mutex_lock(&lock);
  pthread_mutex_unlock(&lock);
  sink++;
}

static void *holder(void *unused) {
  for (;;) {
    sem_wait(&wanted);
    pthread_mutex_lock(&lock);
    sem_post(&held);
    nap(SLOW_NS + 500000);
    pthread_mutex_unlock(&lock);
  }
  return unused;
}

KEEP void descend(int depth, int is_slow) {
  if (depth > 0) descend(depth - 1, is_slow);
  // Only the outermost three calls are slow.
  if (depth == 5 && is_slow) rebuild_index(SLOW_NS);
  sink++;
}

KEEP void handle_request(int is_slow) {
  parse();
  if (is("lock")) take_lock();
  else if (is("jump") && !is_slow) longjmp(out, 1);
  else if (is("die") && !is_slow) pthread_exit(NULL);
  else if (is_slow) rebuild_index(SLOW_NS);
  sink++;
}

// Its last instruction jumps to a function that is only known at run time.
void (*volatile next_step)(long) = rebuild_index;
KEEP void dispatch(int is_slow) {
  parse();
  next_step(is_slow ? SLOW_NS : 0);
}
void (*volatile dispatcher)(int) = dispatch;

KEEP void request_begins(long id) { sink += id; }
KEEP void request_ends(int unused, long id) { sink += unused - id; }

// Ends each request on another thread than the one that began it.
static void *finisher(void *unused) {
  for (long id = 0;; id++) {
    sem_wait(&wanted);
    if (id % 200 == 199) rebuild_index(SLOW_NS);
    request_ends(0, id);
    STAP_PROBE1(server, done, id);
    sem_post(&held);
  }
  return unused;
}

static void *serve_one(void *is_slow) {
  handle_request(is_slow != NULL);
  return NULL;
}

// Any call but these kills the process, as would that of a return probe.
static void confine(void) {
#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      ALLOW(clock_gettime), ALLOW(clock_nanosleep), ALLOW(exit_group), ALLOW(restart_syscall),
      BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
  };
  struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) abort();
}

KEEP void short_nap(void) { nap(1000), sink++; }
KEEP void long_nap(void) { nap(300000000), sink++; }

// Work and sleep for two seconds, and print how long that took. `storm` switches far too often for a
// stack each time, and has two long waits.
static int mix(void) {
  long start = now(CLOCK_MONOTONIC);
  for (int half = 1; half <= 2; half++) {
    while (now(CLOCK_MONOTONIC) < start + half * 1000000000L - 300000000) {
      if (is("storm")) short_nap();
      else rebuild_index(17000000), nap(13000000);
    }
    long_nap();
  }
  fprintf(stderr, "wall %ld\n", now(CLOCK_MONOTONIC) - start);
  return 0;
}

// Rare requests, between many waits that are part of none.
static int idle(void) {
  for (long id = 0;; id++) {
    if (id % 20000 == 0) request_begins(id), request_ends(0, id);
    nap(10000);
  }
}

static void *serve_for_ever(void *unused) {
  for (long id = 0;; id++) handle_request(id % 1000 == 999), nap(20000);
  return unused;
}

int main(int count, char **arguments) {
  mode = arguments[count - 1];
  pthread_t thread;
  sem_init(&wanted, 0, 0), sem_init(&held, 0, 0);
  if (is("mix") || is("storm")) return mix();
  if (is("idle")) return idle();
  if (is("headless")) pthread_create(&thread, NULL, serve_for_ever, NULL), pthread_exit(NULL);
  if (is("once")) return handle_request(1), 0;
  if (is("lock") || is("async")) pthread_create(&thread, NULL, is("lock") ? holder : finisher, NULL);
  if (is("seccomp")) confine();
  for (volatile long id = 0;; id++) {
    int is_slow = id % 1000 == 999;
    if (is("hot")) {
      request_begins(getppid());
    } else if (is("async")) {
      request_begins(id);
      STAP_PROBE1(server, start, id);
      sem_post(&wanted), sem_wait(&held), nap(500000);
    } else if (is("recurse")) {
      descend(7, id % 100 == 99);
    } else if (is("tail")) {
      dispatcher(id % 100 == 99);
    } else if (is("die")) {
      pthread_create(&thread, NULL, serve_one, id % 100 == 99 ? &thread : NULL);
      pthread_join(thread, NULL);
    } else if (!setjmp(out)) {
      if (is_slow && is("lock")) sem_post(&wanted), sem_wait(&held);
      handle_request(is_slow);
    }
    // Longer than any threshold, between calls: a call that was left over would seem slow.
    if (id % 100 == 50 && !is("hot")) nap(4000000);
  }
}
