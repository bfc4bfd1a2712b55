package fleet

import (
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/node"
)

func (f *Fleet) recordXids() {
	for _, xid := range f.library.Xids() {
		f.xidAt.Store(xid.Card, time.Now())
		f.Log.WithFields(logrus.Fields{"gpu": strings.Join(xid.Affected, ","), "xid": xid.Code, "critical": xid.Critical()}).
			Warn("the driver reported an error")
		if !xid.Critical() {
			continue
		}
		for _, uuid := range xid.Affected {
			_ = f.updateRecord(func(r *record) { r.Xids = with(r.Xids, uuid, xid.Code) }) // checkState reports a failure.
		}
	}
}

// criticalXid returns the critical error that the GPU has reported, or its card if it is a MIG device.
func (r record) criticalXid(g node.GPU) (code uint64, failed bool) {
	code, failed = r.Xids[g.UUID]
	if !failed {
		code, failed = r.Xids[g.Card()]
	}
	return code, failed
}

// ErredSince reports whether the GPU's card has reported any error since then.
func (f *Fleet) ErredSince(g GPU, since time.Time) bool {
	stored, _ := f.xidAt.Load(g.Card())
	at, ok := stored.(time.Time)
	return ok && at.After(since)
}
