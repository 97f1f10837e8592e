// life HOW COUNT MICROSECONDS A B runs two twins in turn. A library is loaded, a program is spawned.
//
//   turns       just so
//   ready       the same, once a line comes on standard input
//   busy        the same, after saying that it is ready
//   leaderless  the same as ready, in a thread that outlives the main one
//   fork        loads each library, and calls it in a child
//   reuse       gives every process or thread the same ID, in a pid namespace of its own
//   memfd       from a copy in memory
//   overwrite   from ./current, which is written in place
//   recreate    from ./current, which is deleted first, so that its inode is free for the next

#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

static char **arguments;
static long microseconds;

static int is(const char *how) { return !strcmp(arguments[1], how); }

static void reap(void) {
    int status;
    if (wait(&status) < 0 || status) errx(1, "a twin failed");
}

static void *load_and_call(void *path) {
    static void *first;
    void *library = dlopen(path, RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    int (*work)(long) = dlsym(library, "work");
    if (first && first != work) errx(1, "the libraries are not at one address");
    first = work;
    if (!is("fork")) work(microseconds);
    else if (fork()) reap();
    else _exit(work(microseconds));
    dlclose(library);
    return NULL;
}

static void spawn(const char *path) {
    char time[24];
    snprintf(time, sizeof time, "%ld", microseconds);
    if (!vfork()) _exit(execl(path, path, time, NULL));
    reap();
}

static void copy(const char *from, int to) {
    int file = open(from, O_RDONLY);
    if (sendfile(to, file, NULL, 1 << 30) <= 0) err(1, "copying %s", from);
    close(file);
}

static void run(char *twin, int turn) {
    char place[32] = "./current", *path = place;
    int memory = -1;
    if (is("memfd")) {
        copy(twin, memory = memfd_create("twin", 0));
        snprintf(place, sizeof place, "/proc/self/fd/%d", memory);
    } else if (is("overwrite") || is("recreate")) {
        if (is("recreate")) unlink(place);
        int file = open(place, O_WRONLY | O_CREAT | O_TRUNC, 0755);
        copy(twin, file);
        close(file);
        // Some run for long enough to be read, and the others are gone at once.
        microseconds = atol(arguments[3]) * (turn % 25 ? 1 : 200);
    } else {
        path = twin;
    }
    if (is("reuse")) {
        FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");
        if (!last || fputs("499", last) < 0 || fclose(last)) err(1, "ns_last_pid");
    }

    pthread_t thread;
    if (!strstr(twin, ".so")) spawn(path);
    else if (!is("reuse")) load_and_call(path);
    else if (!pthread_create(&thread, NULL, load_and_call, path)) pthread_join(thread, NULL);
    close(memory);
}

static void *run_all(void *main_thread) {
    if (main_thread) pthread_join((pthread_t)main_thread, NULL);
    if (is("ready") || is("leaderless") || is("busy")) {
        puts("ready");
        fflush(stdout);
        if (!is("busy")) getchar();
    }
    for (int turn = 0; turn < atoi(arguments[2]); turn++) run(arguments[4 + turn % 2], turn);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 6) errx(2, "usage: life HOW COUNT MICROSECONDS A B");
    arguments = argv;
    microseconds = atol(argv[3]);
    pthread_t thread;
    if (is("leaderless") && !pthread_create(&thread, NULL, run_all, (void *)pthread_self()))
        pthread_exit(NULL);
    run_all(NULL);
}
