// One of two programs or libraries, -DTWIN=a or b, with code at the same addresses but other names
// and frames. While it works its thread is called twin_a or twin_b, so each sample says whose it is.
//
// twin MICROSECONDS [COUNT OTHER] works, and then becomes OTHER, COUNT times in all.

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define JOIN(twin, name) twin##_##name
#define EXPAND(twin, name) JOIN(twin, name)
#define OWN(name) EXPAND(TWIN, name)
#define QUOTE(word) #word
#define TEXT(word) QUOTE(word)

#define SAME_PLACE __attribute__((noipa, aligned(256)))

enum { a_frame = 200, b_frame = 520 };

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

SAME_PLACE static int OWN(inner)(void) {
    volatile char frame[OWN(frame)];
    frame[0] = 0;
    for (int turn = 0; turn < 20000; turn++) frame[0]++;
    return frame[0];
}

SAME_PLACE static int OWN(outer)(long microseconds) {
    volatile char frame[OWN(frame)];
    for (long end = now() + microseconds; now() < end;) frame[0] = OWN(inner)();
    return frame[0];
}

SAME_PLACE int work(long microseconds) {
    prctl(PR_SET_NAME, "twin_" TEXT(TWIN));
    OWN(outer)(microseconds);
    return 2 * prctl(PR_SET_NAME, "between");
}

int main(int argc, char **argv) {
    work(atol(argv[1]));
    if (argc == 4 && atoi(argv[2]) > 1) {
        char count[16];
        snprintf(count, sizeof count, "%d", atoi(argv[2]) - 1);
        return execl(argv[3], argv[3], argv[1], count, argv[0], NULL);
    }
}
