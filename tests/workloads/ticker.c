// Calls `tick` for ever. Each call sleeps for 20 ms.

#include <unistd.h>

__attribute__((noipa)) int tick(void) { return usleep(20000) + 1; }

int main(void) {
    for (;;) tick();
}
