// Writes a database as containerd does, with the library that it uses.
//
// The arguments are the file, and JSON with the labels of each sandbox. With a third, it says "ready"
// and goes on rewriting the same labels, with the file locked.
package main

import (
	"encoding/json"
	"fmt"
	"os"

	bolt "go.etcd.io/bbolt"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func nested(bucket *bolt.Bucket, names ...string) *bolt.Bucket {
	for _, name := range names {
		var err error
		bucket, err = bucket.CreateBucketIfNotExists([]byte(name))
		check(err)
	}
	return bucket
}

func main() {
	var sandboxes map[string]map[string]string
	check(json.Unmarshal([]byte(os.Args[2]), &sandboxes))
	db, err := bolt.Open(os.Args[1], 0644, &bolt.Options{NoSync: true, NoFreelistSync: true})
	check(err)
	write := func(others int) {
		check(db.Update(func(tx *bolt.Tx) error {
			top, err := tx.CreateBucketIfNotExists([]byte("v1"))
			check(err)
			containers := nested(top, "k8s.io", "containers")
			// Enough for two levels of branch pages.
			for other := 0; other < others; other++ {
				id := fmt.Sprintf("%02x%062x", other%256, other)
				check(nested(containers, id, "labels").Put([]byte("app"), []byte("other")))
			}
			for id, labels := range sandboxes {
				check(nested(containers, id).Put([]byte("spec"), make([]byte, 9000)))
				for key, value := range labels {
					check(nested(containers, id, "labels").Put([]byte(key), []byte(value)))
				}
			}
			return nil
		}))
	}
	write(1500)
	if len(os.Args) > 3 {
		fmt.Println("ready")
		for {
			write(3)
		}
	}
}
