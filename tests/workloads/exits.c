// Functions that end in every way that a trigger must know. It is decoded, and never run.
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noipa))

volatile int sink;

KEEP int plain(int x) { return x * 3; }
KEEP int jumps(int x) { return plain(x + 1); }
KEEP void hidden(const char *text) { puts(text); }
KEEP void taken(const char *text) { puts(text); }
KEEP int through(int (*next)(int)) { return next(1); }
void (*volatile pointer)(const char *) = taken;
int (*volatile other)(int (*)(int)) = through;

KEEP int chooses(int x, int y) {
    switch (x) {
    case 0: return y + 7;
    case 1: return y * y;
    case 2: sink = y; return 4;
    case 3: return y ^ 99;
    case 4: return sink - y;
    case 5: return y / 7;
    case 6: return y << sink;
    case 7: return sink * 5;
    case 8: return y % 11;
    case 9: return sink | y;
    case 10: return sink & y;
    case 11: return y - 1234;
    }
    return 0;
}

KEEP __attribute__((cold)) void rare(void) { sink++; }
KEEP int splits(int x) {
    if (x == 42) {
        rare();
        return sink;
    }
    return x;
}

// Only its table leads to its cold part.
KEEP int dispatches(int x) {
    plain(0);
    switch (x) {
    case 0: return plain(1) + 1;
    case 1: return plain(2) + 2;
    case 2: rare(); return puts("rare");
    case 3: return plain(4) + 4;
    case 4: return plain(5) + 5;
    case 5: return plain(6) + 6;
    }
    return plain(7) + 7;
}

KEEP int pong(int x);
KEEP int ping(int x) { return x <= 0 ? 1 : pong(x - 1); }
KEEP int pong(int x) { return x <= 0 ? 2 : ping(x - 2); }

KEEP void forever(void) { for (;;) plain(sink); }
KEEP void dies(void) { abort(); }

static __attribute__((noinline)) int cloned(int unused, int x) { return x + sink; }

static int (*choose(void))(int) { return plain; }
int indirect(int) __attribute__((ifunc("choose")));

#ifdef __x86_64__
#define ASM(name, code) __asm__(".text; .globl " #name "; .type " #name ", @function; " #name ": " code "; .size " #name ", . - " #name)
// The byte 0xc3 is `ret`.
ASM(has_table, "lea 1f(%rip), %rax; ret; 1: .byte 0xc3, 0xc3, 0xc3");
ASM(hides_table, "lea 1f(%rip), %rax; jmp *(%rax); 1: .quad 0xc3");
ASM(overlaps, "test %edi, %edi; je 1f + 1; 1: mov $0xc3c3c3c3, %eax; ret");
ASM(starts_locked, "lock incl (%rdi); mov $1, %eax; ret");
ASM(starts_vector, "vpor %ymm0, %ymm1, %ymm2; push %rbx; pop %rbx; ret");
ASM(starts_calling, "call plain; ret");
ASM(runs_on, "inc %edi");
ASM(run_into, "mov %edi, %eax; ret");
#endif

int main(int count, char **words) {
    hidden(words[0]);
    taken(words[0]);
    hidden(words[1]);
    return cloned(1, count) + cloned(1, sink) + indirect(count);
}
