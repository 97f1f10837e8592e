// Spins in functions that only debug information can name. `inner` is inlined into `middle`, and that into `outer`.
#include <stdlib.h>
#include <time.h>

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void inner(unsigned long turn) {
    sink += turn * turn;
}

static inline __attribute__((always_inline)) void middle(void) {
    for (unsigned long turn = 0; turn < 1000000; turn++)
        inner(turn);
}

static __attribute__((noinline)) void outer(void) {
    middle();
    sink++;
}

// The argument is the milliseconds of CPU time to use.
int main(int count, char **arguments) {
    long milliseconds = count > 1 ? atol(arguments[1]) : 200;
    while (clock() < milliseconds * (CLOCKS_PER_SEC / 1000))
        outer();
    return 0;
}
