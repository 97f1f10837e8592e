// Spins for some milliseconds of CPU time on one kind of stack: `stacks MODE MS`.
// `tests/src/stacks.rs` has the stack that each mode must give.

#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa, optimize("no-optimize-sibling-calls")))

static volatile sig_atomic_t done;
static volatile long sink;

static void stop(int signal) { done = signal; }

KEEP static void leaf(void) {
    for (int turn = 0; turn < 100000; turn++) sink++;
}

KEEP static void spin(void) {
    while (!done) leaf();
}

KEEP static void recurse(int depth) {
    if (depth > 1) recurse(depth - 1);
    else spin();
    sink++;
}

KEEP static void deep(void) { recurse(600); }

KEEP static void too_deep(void) { recurse(1500); }

KEEP static void inner_handler(int signal) { spin(); }

KEEP static void outer_handler(int signal) { raise(SIGUSR2); }

KEEP static void signals(void) {
    signal(SIGUSR1, outer_handler);
    signal(SIGUSR2, inner_handler);
    raise(SIGUSR1);
}

KEEP static void timer_handler(int signal) { spin(); }

// A function that makes no call keeps its return address in a register on arm64.
KEEP static void interrupted_leaf(void) {
    while (!done) sink++;
}

KEEP static void interrupted(void) {
    // This timer runs only in user mode, so it cannot fire before its own system call has returned.
    signal(SIGVTALRM, timer_handler);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value = {0, 10000}}, NULL);
    interrupted_leaf();
}

KEEP static void vdso(void) {
    struct timespec now;
    while (!done) clock_gettime(CLOCK_MONOTONIC, &now);
}

KEEP static void in_kernel(void) {
    while (!done) syscall(SYS_getppid);
}

// Under LD_BIND_NOT, each call goes through the PLT into the dynamic linker.
KEEP static void binding(void) {
    while (!done) sink += atoi((const char *volatile)"1") + rand();
}

KEEP static void vforks(void) {
    while (!done) {
        if (vfork() == 0) _exit(0);
        wait(NULL);
    }
}

KEEP static void use(void *first, void *second) { spin(); }

// GCC realigns this frame, and finds its caller's through a DWARF expression.
KEEP static void realigned_frame(int size, int b, int c, int d, int e, int f, int on_stack) {
    _Alignas(64) char aligned[64];
    use(aligned + on_stack, alloca(size));
}

KEEP static void realigned(void) { realigned_frame(100, 0, 0, 0, 0, 0, 1); }

// Most of this frame is never touched, so its pages are not there to be read.
KEEP static void hollow(void) {
    char untouched[40000];
    use(untouched, NULL);
}

// Its call is its last instruction, so the return address is in the next function.
KEEP __attribute__((noreturn)) static void never_returns(void) {
    spin();
    _exit(0);
}

KEEP static void last_call(void) { never_returns(); }

KEEP static void *worker(void *unused) {
    spin();
    return unused;
}

// Whatever lies above a stack is handed over with it, and a few such samples fill the ring of an agent
// that waits for a CPU. So nothing readable lies above this one.
KEEP static void thread(void) {
    const size_t size = 256 << 10;
    char *stack = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, size, PROT_READ | PROT_WRITE);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack, size);
    pthread_t id;
    pthread_create(&id, &attributes, worker, NULL);
    pthread_join(id, NULL);
}

// Code without a file that keeps a frame pointer, and calls its argument.
#ifdef __aarch64__
static const uint32_t GENERATED[] = {0xa9be7bfd, 0x910003fd, 0xd63f0000, 0xa8c27bfd, 0xd65f03c0};
#else
static const uint8_t GENERATED[] = {0x55, 0x48, 0x89, 0xe5, 0x50, 0x50, 0xff, 0xd7, 0xc9, 0xc3};
#endif

static void (*generated)(void (*)(void));

KEEP static void called_back(void) { generated(spin); }

KEEP static void jit(void) {
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, GENERATED, sizeof GENERATED);
    __builtin___clear_cache(code, code + sizeof GENERATED);
    generated = (void *)code;
    generated(called_back);
}

#define MODE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} MODES[] = {MODE(deep),    MODE(too_deep), MODE(signals),   MODE(interrupted), MODE(vdso),
             MODE(in_kernel), MODE(binding), MODE(vforks),   MODE(realigned),   MODE(hollow),
             MODE(last_call), MODE(thread),  MODE(jit)};

KEEP int main(int argc, char **argv) {
    if (argc != 3) return 2;
    long ms = atol(argv[2]);
    struct itimerval timer = {.it_value = {ms / 1000, ms % 1000 * 1000}};
    signal(SIGPROF, stop);
    setitimer(ITIMER_PROF, &timer, NULL);
    for (size_t index = 0; index < sizeof MODES / sizeof *MODES; index++) {
        if (!strcmp(argv[1], MODES[index].name)) {
            MODES[index].run();
            return 0;
        }
    }
    return 2;
}
