package mps

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode"
)

// SweepShm removes what ended containers left in the shared /dev/shm, as their own would have gone with them.
// oldest says when the oldest present holder began, and whether there is one.
func SweepShm(poolsDir string, oldest func() (time.Time, bool)) {
	dir := shmDirIn(poolsDir)
	entries, _ := os.ReadDir(dir) // Most drivers have none.
	var since time.Time
	var held, asked bool
	for _, entry := range entries {
		if mayBeMPSs(entry.Name()) {
			continue
		}
		if !asked {
			since, held = oldest()
			asked = true
		}
		info, err := entry.Info()
		if err != nil || held && entry.IsDir() { // An old folder can have new files deep inside.
			continue
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok && time.Unix(stat.Ctim.Unix()).Before(since) {
			_ = os.RemoveAll(filepath.Join(dir, entry.Name())) // It follows no link. It is tried again at the next poll.
		}
	}
}

// mayBeMPSs is wider than the names that are known, as a newer driver may have others.
func mayBeMPSs(name string) bool {
	words := strings.FieldsFunc(name, func(r rune) bool { return !unicode.IsLetter(r) })
	return strings.HasPrefix(name, "cuda") || slices.Contains(words, "mps")
}
