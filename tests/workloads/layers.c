// Spends the given milliseconds of CPU time under main > outer > middle: three quarters of them in
// the function heavy, and the rest reading /dev/zero.

#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa, optimize("no-optimize-sibling-calls")))

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

KEEP static void heavy(long until) {
    while (cpu_ms() < until)
        for (volatile int turn = 0; turn < 500000; turn++) {}
}

KEEP static void in_kernel(long until) {
    static char buffer[1 << 20];
    int zero = open("/dev/zero", O_RDONLY);
    while (cpu_ms() < until && read(zero, buffer, sizeof buffer) > 0) {}
}

KEEP static void middle(long ms) {
    heavy(ms * 3 / 4);
    in_kernel(ms);
}

KEEP static void outer(long ms) { middle(ms); }

KEEP int main(int argc, char **argv) {
    outer(argc > 1 ? atol(argv[1]) : 1000000);
    return 0;
}
