// Leaves functions in every way but by returning. Each `mark_*` function has one true path, which
// tests/decode_pt/stacks.rs lists.

#include <csetjmp>
#include <csignal>
#include <ucontext.h>

#define KEPT extern "C" __attribute__((noipa))
// Keeps the call before it from becoming a jump.
#define STAY asm volatile("")
#define MARK(name) KEPT void mark_##name() { for (volatile int i = 0; i < 10; i = i + 1); }

MARK(tail) MARK(jumped) MARK(cleanup) MARK(caught) MARK(handler) MARK(signalled) MARK(escaped)
MARK(started) MARK(resumed) MARK(scheduled) MARK(end)

KEPT void tail_callee() { mark_tail(); STAY; }
KEPT void tail_caller() { tail_callee(); }

static sigjmp_buf target;

// The jump goes to an outer frame of a function that has inner ones too.
KEPT void jumper(int depth)
{
	if (depth == 3 && sigsetjmp(target, 0))
		mark_jumped();
	else if (depth)
		jumper(depth - 1);
	else
		siglongjmp(target, 1);
	STAY;
}

struct Guard {
	__attribute__((always_inline)) ~Guard() { mark_cleanup(); }
};

KEPT void thrower() { throw 1; }
KEPT void guarded() { Guard guard; thrower(); }

KEPT void catcher()
{
	try {
		guarded();
	} catch (int) {
		mark_caught();
	}
	STAY;
}

KEPT void handler(int number)
{
	if (number == SIGUSR2)
		siglongjmp(target, 1);
	mark_handler();
	STAY;
}

KEPT void signaller()
{
	signal(SIGUSR1, handler);
	signal(SIGUSR2, handler);
	raise(SIGUSR1);
	mark_signalled();
	if (!sigsetjmp(target, 1))
		raise(SIGUSR2);
	mark_escaped();
	STAY;
}

static ucontext_t outside, inside;

KEPT void yielder() { swapcontext(&inside, &outside); mark_resumed(); STAY; }

KEPT void coroutine()
{
	mark_started();
	for (;;)
		yielder();
}

KEPT void scheduler()
{
	static char stack[1 << 16];

	getcontext(&inside);
	inside.uc_stack = {stack, 0, sizeof stack};
	makecontext(&inside, coroutine, 0);
	for (volatile int i = 0; i < 3; i = i + 1) {
		swapcontext(&outside, &inside);
		mark_scheduled();
	}
}

int main()
{
	tail_caller();
	jumper(4);
	catcher();
	signaller();
	scheduler();
	mark_end();
}
