// An i386 program that needs no 32-bit C library. It spins, partly in system calls through its vDSO.

enum { AT_SYSINFO = 32, SYS_EXIT = 1, SYS_TIMES = 43 };

static unsigned vsyscall;

static inline __attribute__((always_inline)) int call(int number, void *argument) {
    __asm__ volatile("call *%2" : "+a"(number) : "b"(argument), "m"(vsyscall) : "memory");
    return number;
}

__attribute__((noipa)) static int narrow_inner(void) {
    int ticks[4];
    for (volatile int turn = 0; turn < 500; turn++) {}
    call(SYS_TIMES, ticks);
    return ticks[0] + ticks[1];
}

// With any argument it never ends.
__attribute__((noipa, used)) static void narrow_main(unsigned *stack) {
    unsigned count = *stack;
    for (stack += count + 2; *stack++;) {}
    while (*stack != AT_SYSINFO) stack += 2;
    vsyscall = stack[1];
    while (narrow_inner() < 30 || count > 1) {}
    call(SYS_EXIT, 0);
}

__asm__(".globl _start\n.type _start, @function\n"
        "_start: xor %ebp, %ebp\npush %esp\ncall narrow_main\n.size _start, . - _start");
