// The C in the middle of the stacks of known.py. Built as a program, it embeds the Python in the
// library that its first argument names.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/random.h>

static volatile int calls;

__attribute__((noinline)) void through(void (*callback)(void)) {
    callback();
    calls++;
}

void into_kernel(void) {
    static char bytes[1 << 16];
    calls += getrandom(bytes, sizeof bytes, GRND_INSECURE) > 0;
}

static void *start(void *callback) {
    through(callback);
    return NULL;
}

void in_thread(void (*callback)(void)) {
    pthread_t thread;
    pthread_create(&thread, NULL, start, callback);
    pthread_join(thread, NULL);
}

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW | RTLD_GLOBAL);
    int (*run)(int, char **) = library ? dlsym(library, "Py_BytesMain") : NULL;
    if (!run) return fprintf(stderr, "%s\n", dlerror());
    return run(count - 2, words + 2) + (calls < 0);
}
