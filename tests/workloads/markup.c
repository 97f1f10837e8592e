// Spins under a name, and in a function, that would be markup or separators if they were not kept as text.
#include <stdio.h>
#include <sys/prctl.h>

static volatile unsigned long sink;

// The test renames this function with objcopy.
__attribute__((noinline)) void renamed(void) {
    for (int turn = 0; turn < 1000000; turn++)
        sink++;
}

int main(void) {
    prctl(PR_SET_NAME, "<b>\"a';\n&</b>");
    puts("ready");
    fflush(stdout);
    for (;;)
        renamed();
}
