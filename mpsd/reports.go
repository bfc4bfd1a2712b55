package mpsd

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

const (
	// The status shows at most shownUngranted containers, each for shownFor.
	shownUngranted = 128
	shownFor       = time.Hour
	// countedUngranted is more than a runtime keeps. Each plugin that connects reports all of those again.
	countedUngranted = 4096
)

// reports keeps what the NRI plugin reports, across restarts of either.
type reports struct {
	store ledger.Ledger
	log   logrus.FieldLogger
	count func()

	// mu guards the rest.
	mu      sync.Mutex
	kept    ledger.Reports
	unsaved bool
	errs    service.ErrorLog
}

func openReports(store ledger.Ledger, log logrus.FieldLogger, count func()) *reports {
	kept, err := store.Reports()
	if err != nil {
		log.WithError(err).Warn("the NRI plugin's reports are lost, so a container may be reported again")
	}
	return &reports{store: store, log: log, count: count, kept: kept}
}

func (r *reports) add(_ context.Context, report api.PluginReport) (none, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.kept.SkipLists = report.SkipLists
	for _, c := range report.Ungranted {
		if slices.Contains(r.kept.Counted, c.ID) {
			continue
		}
		r.kept.Counted = lastOf(append(r.kept.Counted, c.ID), countedUngranted)
		r.kept.Ungranted = lastOf(append(r.kept.Ungranted, c), shownUngranted)
		r.count()
		shares.LogFor(r.log, c.Holder).WithFields(logrus.Fields{"container": c.Container, "detail": c.Message}).
			Warn("a container started without its share")
	}
	r.saveLocked()
	return none{}, nil
}

func lastOf[T any](all []T, n int) []T { return all[max(len(all)-n, 0):] }

// latest returns the ungranted containers that the status shows.
func (r *reports) latest() []api.UngrantedContainer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.kept.Ungranted), func(c api.UngrantedContainer) bool { return time.Since(c.At) > shownFor })
}

// repair writes the file again if it has been removed, or could not be written.
func (r *reports) repair() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unsaved || len(r.kept.SkipLists) > 0 && !r.store.HasReports() {
		r.saveLocked()
	}
}

func (r *reports) saveLocked() {
	err := r.store.SaveReports(r.kept)
	r.unsaved = err != nil
	r.errs.Warn(r.log, err, "can't record the NRI plugin's reports")
}
