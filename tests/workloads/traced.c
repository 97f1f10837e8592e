/*
 * traced [alpha|beta]
 *
 * Spins for ever in the functions of one mode, by default the program's name.
 * They all bear the mode's name, so a function tells whose trace it is in.
 * MODE_round calls MODE_step three times through a pointer, and MODE_step
 * calls MODE_leaf twice.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <string.h>

#define FUNCTION __attribute__((noipa)) static unsigned

#define MODE(name)                                                   \
	FUNCTION name##_leaf(unsigned x)                             \
	{                                                            \
		for (unsigned i = x >> 30; i < 6; i++)               \
			x = x * 1664525 + 1013904223;                \
		return x;                                            \
	}                                                            \
	FUNCTION name##_step(unsigned x)                             \
	{                                                            \
		return name##_leaf(name##_leaf(x) + 1) + 1;          \
	}                                                            \
	FUNCTION name##_round(unsigned x)                            \
	{                                                            \
		unsigned (*volatile step)(unsigned) = name##_step;   \
		return step(step(step(x))) + 1;                      \
	}                                                            \
	FUNCTION name##_main(void)                                   \
	{                                                            \
		for (unsigned x = 1;;)                               \
			x = name##_round(x);                         \
	}

MODE(alpha)
MODE(beta)

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : program_invocation_short_name;

	if (!strcmp(mode, "alpha"))
		alpha_main();
	if (!strcmp(mode, "beta"))
		beta_main();
	return 2;
}
