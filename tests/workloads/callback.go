// Go calls C, which calls Go.
package main

/*
extern void back(void);
static __attribute__((noinline)) void forth(void) {
	for (int turn = 0; turn < 500; turn++) back();
}
static void start(void) { forth(); }
*/
import "C"

var sink int

//go:noinline
func spin() {
	for turn := 0; turn < 2000000; turn++ {
		sink += turn
	}
}

//export back
func back() { spin() }

func main() { C.start() }
