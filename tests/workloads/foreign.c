/*
 * Maps the program CODE, which is for another machine, as code at ADDRESS, and
 * spins for ever. The test PMU makes up the trace of running it.
 */

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

__attribute__((noipa)) static void spin(void)
{
	for (volatile int i = 0; i < 3000000; i++)
		;
}

int main(void)
{
	int file = open(CODE, O_RDONLY);

	if (mmap((void *)ADDRESS, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC,
		 MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED)
		return 1;
	for (;;)
		spin();
}
