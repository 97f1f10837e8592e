// Spends its time in each of the places where frame pointers mislead, under known callers.
package main

import (
	"crypto/sha256"
	"runtime"
	"time"
)

var sink int

// A leaf with no frame.
//
//go:noinline
func leaf(value int) int { return value*31 + 7 }

// So short that many samples fall in its prologue and epilogue.
//
//go:noinline
func framed(value int) int { return leaf(value) + 1 }

//go:noinline
func large(value int) int {
	var room [40000]byte
	room[uint(value)%40000] = 1
	return framed(value) + int(room[7])
}

//go:noinline
func calls() {
	for turn := 0; turn < 100000; turn++ {
		sink += framed(turn)
	}
	for turn := 0; turn < 200; turn++ {
		sink += large(turn)
	}
}

//go:noinline
func hashes(text []byte) { sink += int(sha256.Sum256(text)[0]) }

//go:noinline
func clocks() {
	for turn := 0; turn < 4000; turn++ {
		sink += time.Now().Nanosecond()
	}
}

//go:noinline
func yields() {
	for turn := 0; turn < 1000; turn++ {
		runtime.Gosched()
	}
}

func main() {
	text := make([]byte, 200000)
	for turn := 0; turn < 600; turn++ {
		calls()
		hashes(text)
		clocks()
		yields()
	}
}
