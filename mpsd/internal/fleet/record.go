package fleet

import (
	"maps"

	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// record is the node's record in the ledger. Its maps and lists are replaced and never changed in place, so a copy can be kept.
type record struct{ ledger.Node }

func (f *Fleet) record() record {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.saved
}

// updateRecord changes the record in memory, and says why it could not be saved. The next reconcile tries again.
func (f *Fleet) updateRecord(change func(*record)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.saved)
	return f.Ledger.SaveNode(f.saved.Node)
}

// with returns a copy of a map that has this value.
func with[V any](m map[string]V, key string, value V) map[string]V {
	next := map[string]V{}
	maps.Copy(next, m)
	next[key] = value
	return next
}

// without returns a copy of a map that lacks these keys.
func without[V any](m map[string]V, keys ...string) map[string]V {
	next := maps.Clone(m)
	for _, key := range keys {
		delete(next, key)
	}
	return next
}
