// For each line of input, prints the nanoseconds of one call of `probed`, or with an argument those
// of one context switch.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define TURNS 100000

static int there[2], back[2];
static volatile long sink;

__attribute__((noipa)) void probed(void) { sink++; }

static void *echo(void *unused) {
  for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;) {}
  return unused;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char **arguments) {
  cpu_set_t one;
  pthread_t thread;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back)) return 1;
  pthread_create(&thread, NULL, echo, NULL);
  puts("ready"), fflush(stdout);
  for (char line[8]; fgets(line, sizeof line, stdin);) {
    double start = now();
    for (int turn = 0; turn < TURNS; turn++) {
      if (count == 1) probed();
      else if (write(there[1], line, 1) != 1 || read(back[0], line, 1) != 1) return 1;
    }
    printf("%f\n", (now() - start) / TURNS / count), fflush(stdout);
  }
}
