package fleet

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/text"
)

// Drain drains GPUs, or undoes that, and returns their UUIDs. No share is booked on them after it has returned.
// It waits for neither the driver nor MPS.
func (f *Fleet) Drain(req api.DrainRequest) ([]string, error) {
	if req.For != "" && len(req.GPUs) > 0 {
		return nil, refusal.New(refusal.InvalidRequest, "an automatic drain is of the whole node, and names no GPU")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	uuids, err := f.saved.resolve(req.GPUs)
	if err != nil {
		return nil, err
	}
	next := f.saved
	switch {
	case req.For == "":
		next = f.saved.afterOperatorsDrain(uuids, len(req.GPUs) == 0, req.Undo)
	case req.Undo:
		next.DrainedFor = ""
	default:
		next.DrainedFor = req.For
	}
	if !reflect.DeepEqual(next, f.saved) {
		if err := f.Ledger.SaveNode(next.Node); err != nil {
			return nil, fmt.Errorf("save the drain: %w", err)
		}
		f.saved = next
		f.Log.WithFields(logrus.Fields{"gpus": strings.Join(uuids, ","), "undo": req.Undo, "for": req.For}).Info("drain")
		f.storeLocked(*f.View())
		f.trigger.Fire()
	}
	return uuids, nil
}

// store publishes a view.
func (f *Fleet) store(view View) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.storeLocked(view)
}

// storeLocked lays the latest drain over a view that may have been made before it. Drained GPUs
// close at once, and those that are no longer drained open at the next reconcile.
func (f *Fleet) storeLocked(view View) {
	view.Drained, view.DrainedFor, view.GPUs = f.saved.wholeDrained(), f.saved.DrainedFor, slices.Clone(view.GPUs)
	resuming := refusal.New(refusal.NotReady, "the drain has just been undone, and MPS is starting")
	for i := range view.GPUs {
		g := &view.GPUs[i]
		g.Draining = f.saved.drained(g.GPU.GPU)
		if g.Draining {
			g.Closed = f.saved.drainRefusal()
		} else if g.Closed != nil && g.Closed.Reason == refusal.Draining {
			g.Closed, view.Starting = resuming, true
		}
	}
	if view.Problem != nil && view.Problem.Reason == refusal.Draining && !view.Drained {
		view.Problem, view.Starting = resuming, true
	}
	f.view.Store(&view)
}

// afterOperatorsDrain returns the node's next record. Undoing a drain also says that a failed GPU has been repaired.
func (r record) afterOperatorsDrain(uuids []string, wholeNode, undo bool) record {
	next := r
	next.DrainAll = !undo && (r.DrainAll || wholeNode)
	next.Drained = nil
	for _, g := range r.Seen.GPUs {
		if named := slices.Contains(uuids, g.UUID); named && undo {
			next.Xids = without(next.Xids, g.UUID, g.Card())
		} else if named || r.drainedByOperator(g) {
			next.Drained = append(next.Drained, g.UUID)
		}
	}
	next.Drained = append(next.Drained, r.wholeCards(next.Drained)...)
	return next
}

func (r record) drainRefusal() *refusal.Error {
	if r.DrainedFor != "" {
		return refusal.New(refusal.Draining, "the node is drained for %s", text.Clean(r.DrainedFor))
	}
	return refusal.New(refusal.Draining, "drained by the operator; `mpshare drain --undo` on the node ends that")
}

// resolve returns the UUIDs of the GPUs with these UUIDs or indexes, or of all if there are none.
func (r record) resolve(names []string) ([]string, error) {
	var selection config.Selection
	if len(names) > 0 {
		selection.Only = names
	}
	if unknown := selection.Unmatched(r.Seen); len(unknown) > 0 {
		return nil, refusal.New(refusal.NoSuchGPU, "this node has no GPU %q; give a UUID from `mpshare gpus`, or a card's index", unknown[0])
	}
	var uuids []string
	for i, selected := range selection.Selected(r.Seen) {
		if selected {
			uuids = append(uuids, r.Seen.GPUs[i].UUID)
		}
	}
	return uuids, nil
}

// wholeCards returns the cards whose MIG devices are all drained, so that the drain outlasts a new layout.
func (r record) wholeCards(drained []string) []string {
	whole := map[string]bool{}
	for _, g := range r.Seen.GPUs {
		if all, seen := whole[g.Parent]; g.Parent != "" {
			whole[g.Parent] = (all || !seen) && slices.Contains(drained, g.UUID)
		}
	}
	maps.DeleteFunc(whole, func(_ string, all bool) bool { return !all })
	return slices.Sorted(maps.Keys(whole))
}

func (r record) drained(g node.GPU) bool { return r.DrainedFor != "" || r.drainedByOperator(g) }

func (r record) drainedByOperator(g node.GPU) bool {
	return r.DrainAll || slices.Contains(r.Drained, g.UUID) || slices.Contains(r.Drained, g.Card())
}

func (r record) wholeDrained() bool {
	gpus := r.Seen.GPUs
	return r.DrainAll || r.DrainedFor != "" ||
		len(gpus) > 0 && !slices.ContainsFunc(gpus, func(g node.GPU) bool { return !r.drained(g) })
}
