// Allocates, sorts, hashes and asks the time on several goroutines, for two seconds.
package main

import (
	"crypto/sha256"
	"encoding/json"
	"sort"
	"sync"
	"time"
)

type item struct {
	Key   int
	Label string
}

//go:noinline
func tiny(value int) int {
	for turn := 0; turn < 2000; turn++ {
		value = value*31 + turn
	}
	return value
}

//go:noinline
func work(seed int) {
	items := make([]item, 2000)
	for index := range items {
		items[index] = item{tiny(index+seed) % 1000, time.Now().String()}
	}
	sort.Slice(items, func(a, b int) bool { return items[a].Key < items[b].Key })
	text, _ := json.Marshal(items)
	sha256.Sum256(text)
}

func main() {
	var workers sync.WaitGroup
	end := time.Now().Add(2 * time.Second)
	for worker := 0; worker < 3; worker++ {
		workers.Add(1)
		go func(seed int) {
			defer workers.Done()
			for time.Now().Before(end) {
				work(seed)
			}
		}(worker)
	}
	workers.Wait()
}
