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
	dir := ShmDir(poolsDir)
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

// ShmUsage returns the bytes that are used of the shared /dev/shm, and its size, which is 0 if no pool has one.
func ShmUsage(poolsDir string) (used, size uint64) {
	var fs syscall.Statfs_t
	if dir := ShmDir(poolsDir); !isMountPoint(dir) || syscall.Statfs(dir, &fs) != nil {
		return 0, 0
	}
	return (fs.Blocks - fs.Bfree) * uint64(fs.Bsize), fs.Blocks * uint64(fs.Bsize)
}

// mayBeMPSs is wider than the names that are known, as a newer driver may have others.
func mayBeMPSs(name string) bool {
	words := strings.FieldsFunc(name, func(r rune) bool { return !unicode.IsLetter(r) })
	return strings.HasPrefix(name, "cuda") || slices.Contains(words, "mps")
}
