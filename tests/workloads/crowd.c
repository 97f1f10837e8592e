// crowd COUNT keeps that many children alive, each under a name that none had before. A child sleeps
// for up to 8 seconds, works for 3 ms and is replaced. Each start prints a dot.

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

__attribute__((noipa)) static void work(void) {
    for (clock_t end = clock() + 3000; clock() < end;)
        for (volatile int turn = 0; turn < 50000; turn++) {}
}

int main(int argc, char **argv) {
    // On a busy machine the children pile up, and would crowd the agent out.
    if (nice(15) == -1) return 1;
    for (int number = 0;; number++) {
        if (number >= atoi(argv[1])) wait(NULL);
        int nap = rand() % 8000000;
        char name[16];
        snprintf(name, sizeof name, "job%d", number);
        if (fork() == 0) {
            prctl(PR_SET_NAME, name);
            usleep(nap);
            work();
            _exit(0);
        }
        if (write(1, ".", 1) != 1) return 1;
    }
}
