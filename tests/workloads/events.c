// Causes three times as many events in `many` as in `few`, and prints their total: `events time` in
// nanoseconds of CPU time, or `events faults`. The faults of `few` come slowly, so it runs longer and
// gets more samples, and only their periods give the right shares.

#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define KEEP __attribute__((noipa, optimize("no-optimize-sibling-calls")))

enum { FAULTS = 8000, NANOSECONDS = 200000000, PAGE = 4096, PAGES = 100 };

static volatile long sink;
static char *pages;

static void spin(int turns) {
    while (turns--) sink++;
}

static long cpu_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static long cause(int shares, int pause) {
    if (!pages) {
        long start = cpu_time();
        while (cpu_time() - start < shares * NANOSECONDS) spin(10000);
        return cpu_time() - start;
    }
    for (int fault = 0; fault < shares * FAULTS; fault++) {
        if (fault % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
        pages[fault % PAGES * PAGE] = 1;
        spin(pause);
    }
    return shares * FAULTS;
}

KEEP static long many(void) { return cause(3, 1000); }

KEEP static long few(void) { return cause(1, 10000); }

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    if (!strcmp(argv[1], "faults"))
        pages = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long total = few();
    printf("%ld\n", total + many());
}
