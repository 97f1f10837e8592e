/*
 * descent [nap|greedy|skip]
 *
 * Calls level_00 to level_99 through generated code that has no frame pointer,
 * spins in each level on the way down, and runs itself again. With `nap`
 * it gives up its CPU before each spin, and with `greedy` only at the end.
 * `skip` is greedy too, and its generated code leaves its caller's frame pointer
 * in place, so that a walk by frame pointers skips the caller.
 *
 * It keeps what a call-stack LBR would hold where tests/pmu/cycles_pmu.c reads
 * it. Calls to spin are marked as mispredicted, and all others as predicted.
 * Build it with -O2 -fno-omit-frame-pointer -static -nostdlib.
 */

#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define DEPTH 32
#define MISPREDICTED 1
#define PREDICTED 2
#define FUNCTION __attribute__((noipa, used)) static void

typedef unsigned long word;

struct ring {
	word top, slots[DEPTH][3];
};

#define RING ((volatile struct ring *)0x10000000)

static int naps;

__attribute__((always_inline)) static inline word sys(word number, word a, word b, word c, word d)
{
	register word r10 asm("r10") = d, r8 asm("r8") = -1, r9 asm("r9") = 0;

	asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory");
	return number;
}

#define PUSH(back, to, flags)                                        \
	do {                                                         \
		volatile word *slot = RING->slots[(RING->top + 1) % DEPTH]; \
		slot[0] = (word)(back) - 1;                          \
		slot[1] = (word)(to);                                \
		slot[2] = flags;                                     \
		RING->top++;                                         \
	} while (0)
#define ENTER(function, flags) PUSH(__builtin_return_address(0), function, flags)
#define LEAVE() (RING->slots[RING->top-- % DEPTH][0] = 0)

/* The loop has a name of its own: a sample in it finds the ring up to date. */
asm("	.text\n"
    "	.type	spin, @function\n"
    "spin:\n"
    "	.cfi_startproc\n"
    "1:	dec	%rdi\n"
    "	jnz	1b\n"
    "	jmp	spin_end\n"
    "	.cfi_endproc\n"
    "	.size	spin, . - spin\n");
void spin(word turns);

FUNCTION spin_end(void)
{
	LEAVE();
}

FUNCTION spin_start(word turns)
{
	ENTER(spin, MISPREDICTED);
	spin(turns);
}

extern void (*const levels[])(void);

#define LEVEL(tens, ones)                                            \
	FUNCTION level_##tens##ones(void)                            \
	{                                                            \
		static const word nap[2] = { 0, 200000 };            \
		ENTER(level_##tens##ones, PREDICTED);                \
		if (naps)                                            \
			sys(SYS_nanosleep, (word)nap, 0, 0, 0);      \
		spin_start(100000);                                  \
		if (10 * tens + ones < 99)                           \
			levels[10 * tens + ones + 1]();              \
		LEAVE();                                             \
	}
#define NAME(tens, ones) level_##tens##ones,
#define TEN(F, t) F(t, 0) F(t, 1) F(t, 2) F(t, 3) F(t, 4) F(t, 5) F(t, 6) F(t, 7) F(t, 8) F(t, 9)
#define ALL(F) TEN(F, 0) TEN(F, 1) TEN(F, 2) TEN(F, 3) TEN(F, 4) TEN(F, 5) TEN(F, 6) TEN(F, 7) TEN(F, 8) TEN(F, 9)

ALL(LEVEL)
void (*const levels[])(void) = { ALL(NAME) };

static void *generated;

/* The generated code passes on its own return address. */
FUNCTION callback(void *self, void *generated_returns_to)
{
	PUSH(generated_returns_to, generated, PREDICTED);
	ENTER(callback, PREDICTED);
	level_00();
	LEAVE();
	LEAVE();
}

FUNCTION run(word *arguments)
{
	/* mov (%rsp), %rsi; push %rbp; xor %ebp, %ebp; call *%rdi; pop %rbp; ret */
	static const char code[] = "\x48\x8b\x34\x24\x55\x31\xed\xff\xd7\x5d\xc3";
	const word data = PROT_READ | PROT_WRITE, private = MAP_PRIVATE | MAP_ANONYMOUS;
	static const word priority = 1, rest[2] = { 0, 10000000 };
	const char mode = arguments[0] > 1 ? *(char *)arguments[2] : 0;

	sys(SYS_mmap, (word)RING, 4096, data, private | MAP_FIXED);
	ENTER(run, PREDICTED);
	naps = mode == 'n';
	if (mode == 'g' || mode == 's')
		sys(SYS_sched_setscheduler, 0, SCHED_FIFO, (word)&priority, 0);
	generated = (void *)sys(SYS_mmap, 0, 4096, data | PROT_EXEC, private);
	for (word i = 0; i < sizeof(code); i++)
		((volatile char *)generated)[i] = code[i];
	if (mode == 's')
		((volatile short *)(generated + 5))[0] = 0x9066; /* nop */
	((void (*)(void *))generated)(callback);
	sys(SYS_nanosleep, (word)rest, 0, 0, 0);
	sys(SYS_execve, arguments[1], (word)&arguments[1], 0, 0);
	sys(SYS_exit, 1, 0, 0, 0);
}

asm("	.text\n"
    "	.globl	_start\n"
    "	.type	_start, @function\n"
    "_start:\n"
    "	.cfi_startproc\n"
    "	.cfi_undefined rip\n"
    "	mov	%rsp, %rdi\n"
    "	call	run\n"
    "	hlt\n"
    "	.cfi_endproc\n"
    "	.size	_start, . - _start\n");
