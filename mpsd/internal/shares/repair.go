package shares

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"slices"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// loadLocked adds the records that memory lacks. While one can't be read, its room is unknown, so nothing new is booked.
func (r *Registry) loadLocked() error {
	holders, err := r.Store.Holders()
	if errors.Is(err, ledger.ErrNewer) {
		return err
	}
	r.readErrors.Warn(r.Log, err, "part of the ledger is damaged or can't be read, and will be rebuilt from what runs")
	r.unreadable = nil
	if errors.Is(err, ledger.ErrUnreadable) {
		cause, _ := errors.AsType[*fs.PathError](err)
		r.unreadable = refusal.New(refusal.NotReady, "%v, so no new share is booked: %v", ledger.ErrUnreadable, cause)
	}
	for _, h := range holders {
		if r.holdsLocked(h.Key()) || r.unsaved[h.Key()] {
			continue
		}
		if len(h.Request.Requests) == 0 {
			h.Request, _ = parseRequest(h) // Without one it keeps its shares, and the containers that it has had can restart.
		}
		r.putLocked(h)
	}
	r.sweepLocked()
	return nil
}

// Repair makes the ledger agree with memory again, after files were removed or could not be read or written.
func (r *Registry) Repair() {
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	if r.unreadable != nil {
		err = r.loadLocked()
	}
	for _, key := range r.Store.Missing(slices.Collect(maps.Values(r.holders))) {
		r.unsaved[key] = true
	}
	for _, key := range slices.Sorted(maps.Keys(r.unsaved)) {
		err = cmp.Or(err, r.syncLocked(key))
	}
	r.writeErrors.Warn(r.Log, err, "can't repair the ledger yet")
}

// syncLocked writes or removes a holder's record. If that fails, Repair tries again.
func (r *Registry) syncLocked(key string) (err error) {
	if h, held := r.holders[key]; held {
		err = r.Store.Save(h)
	} else {
		err = r.Store.Remove(key)
	}
	if err != nil {
		r.unsaved[key] = true
	} else {
		delete(r.unsaved, key)
	}
	return err
}
