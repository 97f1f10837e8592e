// A process with threads and children, each of which spins in a function named after it.
//
// Some of them start at once. After a line on standard input, the others start.
// With the argument "exec", a second thread instead replaces the process, on that line.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define SPINNER(name)                                    \
    __attribute__((noipa)) static void *name(void *arg) { \
        prctl(PR_SET_NAME, #name);                       \
        for (;;) spin();                                 \
        return arg;                                      \
    }

__attribute__((noipa)) static void spin(void) {
    for (volatile int turn = 0; turn < 100000; turn++) {}
}

SPINNER(old_thread)
SPINNER(old_child)
SPINNER(new_thread)
SPINNER(new_orphan)
SPINNER(after_exec)

static void *exec_on_line(void *arg) {
    getchar();
    execl("/proc/self/exe", "family", "replaced", NULL);
    return arg;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc > 1 && !strcmp(argv[1], "replaced")) after_exec(NULL);
    int execs = argc > 1;
    if (!execs && fork() == 0) old_child(NULL);
    pthread_create(&thread, NULL, execs ? exec_on_line : old_thread, NULL);
    puts("ready");
    fflush(stdout);
    if (!execs) {
        getchar();
        if (fork() == 0) {
            if (fork() == 0) new_orphan(NULL);
            _exit(0);
        }
        pthread_create(&thread, NULL, new_thread, NULL);
    }
    pause();
}
