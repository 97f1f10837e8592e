/*
 * Calls of many lengths and depths: direct, through a pointer, recursive, and
 * around a system call. Built at -O1 without a C library, so that every
 * function has a name, and begins with a call and ends with a return.
 */

#define FUNCTION __attribute__((noipa)) static unsigned

FUNCTION spin(unsigned x, unsigned times)
{
	while (times--)
		x = x * 1664525 + 1013904223;
	return x;
}

FUNCTION enter_kernel(unsigned x)
{
	long result = 39; /* getpid */

	__asm__ volatile("syscall" : "+a"(result) : : "rcx", "r11", "memory");
	return x + 1;
}

FUNCTION descend(unsigned x, unsigned depth)
{
	return (depth ? descend(spin(x, 3), depth - 1) : spin(x, 1 + (x >> 25))) + 1;
}

FUNCTION request(unsigned x)
{
	unsigned (*volatile indirect)(unsigned, unsigned) = descend;

	for (unsigned i = x >> 30; i < 5; i++)
		x = indirect(x, x >> 29);
	return (x >> 29 ? x : enter_kernel(x)) + 1;
}

FUNCTION serve(void)
{
	unsigned x = 1;

	for (unsigned i = 0; i < 300; i++)
		x = request(spin(x, 1));
	return x;
}

void _start(void)
{
	serve();
	__asm__ volatile("syscall" : : "a"(60), "D"(0));
	__builtin_unreachable();
}
