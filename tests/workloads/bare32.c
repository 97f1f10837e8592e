// A 32-bit program without a C library: sorts through a function pointer, and exits.

static int numbers[300];

static int is_less(int a, int b) { return a < b; }
static int (*volatile compare)(int, int) = is_less;

static void sort(int *first, int count)
{
	int low = 0;

	if (count < 2)
		return;
	for (int i = 0; i < count; i++) {
		if (i == count - 1 || compare(first[i], first[count - 1])) {
			int swapped = first[i];

			first[i] = first[low];
			first[low++] = swapped;
		}
	}
	sort(first, low - 1);
	sort(first + low, count - low);
}

static void system_call(int number)
{
	__asm__ volatile("int $0x80" : "+a"(number) : "b"(0));
}

void _start(void)
{
	enum { EXIT = 1, GETPID = 20 };

	for (int i = 0; i < 300; i++)
		numbers[i] = i * 7919 % 1009;
	system_call(GETPID);
	sort(numbers, 300);
	system_call(EXIT);
}
