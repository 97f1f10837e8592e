// Does nothing until a line comes on standard input, and then works too briefly to be looked at.
//
// "fork" starts many children that each spin for 3 ms. "exec" spins, then becomes `sleep`.

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

__attribute__((noipa)) static void spin(long ms) {
    for (clock_t end = clock() + ms * 1000; clock() < end;)
        for (volatile int turn = 0; turn < 100000; turn++) {}
}

int main(int argc, char **argv) {
    puts("ready");
    fflush(stdout);
    getchar();
    if (argc > 1 && !strcmp(argv[1], "exec")) {
        spin(10);
        execlp("sleep", "sleep", "1", NULL);
    }
    for (int child = 0; child < 40; child++) {
        if (fork() == 0) {
            spin(3);
            _exit(0);
        }
        wait(NULL);
    }
    pause();
}
