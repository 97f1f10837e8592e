// One call in 50 is slow. It grows its stack, and ends on another thread than it began on.
package main

import (
	"runtime"
	"syscall"
	"time"
)

var sink int

//go:noinline
func grow(depth int) int {
	var room [512]byte
	if depth == 0 {
		return 0
	}
	room[depth] = 1
	return grow(depth-1) + int(room[sink&511])
}

//go:noinline
func crunch() {
	for end := time.Now().Add(3 * time.Millisecond); time.Now().Before(end); {
		for i := 0; i < 20000; i++ {
			sink += i
		}
	}
}

//go:noinline
func handle(isSlow bool) {
	if !isSlow {
		return
	}
	sink += grow(200)
	release := make(chan bool)
	for first := syscall.Gettid(); syscall.Gettid() == first; {
		// The new goroutine is likely to get this thread, and keeps it.
		locked := make(chan bool)
		go func() {
			runtime.LockOSThread()
			locked <- true
			<-release
			runtime.UnlockOSThread()
		}()
		<-locked
	}
	crunch()
	time.Sleep(5 * time.Millisecond)
	close(release)
}

func main() {
	for id := 0; ; id++ {
		done := make(chan bool)
		go func(isSlow bool) {
			handle(isSlow)
			done <- true
		}(id%50 == 49)
		<-done
		time.Sleep(100 * time.Microsecond)
	}
}
