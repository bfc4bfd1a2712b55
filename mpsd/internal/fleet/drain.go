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
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// Drain drains GPUs, or undoes that, and returns their UUIDs. No share is booked on them after it has returned.
func (f *Fleet) Drain(req api.DrainRequest) ([]string, error) {
	if req.For != "" && len(req.GPUs) > 0 {
		return nil, refusal.New(refusal.InvalidRequest, "an automatic drain is of the whole node, and names no GPU")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	uuids, err := f.resolve(req.GPUs)
	if err != nil {
		return nil, err
	}
	next := f.saved
	switch {
	case req.For == "":
		next = f.afterOperatorsDrain(uuids, len(req.GPUs) == 0, req.Undo)
	case req.Undo:
		next.DrainedFor = ""
	default:
		next.DrainedFor = req.For
	}
	if !reflect.DeepEqual(next, f.saved) {
		if err := f.Ledger.SaveNode(next); err != nil {
			return nil, fmt.Errorf("save the drain: %w", err)
		}
		f.saved = next
		f.Log.WithFields(logrus.Fields{"gpus": strings.Join(uuids, ","), "undo": req.Undo, "for": req.For}).Info("drain")
		f.publishDrain()
		f.trigger.Fire()
	}
	return uuids, nil
}

// afterOperatorsDrain returns the node's next record. Undoing a drain also says that a failed GPU has been repaired.
func (f *Fleet) afterOperatorsDrain(uuids []string, wholeNode, undo bool) ledger.Node {
	next := f.saved
	next.DrainAll = !undo && (f.saved.DrainAll || wholeNode)
	next.Drained, next.Xids = nil, maps.Clone(f.saved.Xids)
	for _, g := range f.saved.Seen.GPUs {
		if named := slices.Contains(uuids, g.UUID); named && undo {
			delete(next.Xids, g.UUID)
			delete(next.Xids, g.Card())
		} else if named || f.drainedByOperator(g) {
			next.Drained = append(next.Drained, g.UUID)
		}
	}
	next.Drained = append(next.Drained, f.wholeCards(next.Drained)...)
	return next
}

func (f *Fleet) drainRefusal() *refusal.Error {
	if f.saved.DrainedFor != "" {
		return refusal.New(refusal.Draining, "the node is drained for %s", text.Clean(f.saved.DrainedFor))
	}
	return refusal.New(refusal.Draining, "drained by the operator; `mpshare drain --undo` on the node ends that")
}

// resolve returns the UUIDs of the GPUs with these UUIDs or indexes, or of all if there are none.
func (f *Fleet) resolve(names []string) ([]string, error) {
	var selection config.Selection
	if len(names) > 0 {
		selection.Only = names
	}
	if unknown := selection.Unmatched(f.saved.Seen); len(unknown) > 0 {
		return nil, refusal.New(refusal.NoSuchGPU, "this node has no GPU %q; give a UUID from `mpshare gpus`, or a card's index", unknown[0])
	}
	var uuids []string
	for i, selected := range selection.Selected(f.saved.Seen) {
		if selected {
			uuids = append(uuids, f.saved.Seen.GPUs[i].UUID)
		}
	}
	return uuids, nil
}

// wholeCards returns the cards whose MIG devices are all drained, so that the drain outlasts a new layout.
func (f *Fleet) wholeCards(drained []string) []string {
	whole := map[string]bool{}
	for _, g := range f.saved.Seen.GPUs {
		if all, seen := whole[g.Parent]; g.Parent != "" {
			whole[g.Parent] = (all || !seen) && slices.Contains(drained, g.UUID)
		}
	}
	maps.DeleteFunc(whole, func(_ string, all bool) bool { return !all })
	return slices.Sorted(maps.Keys(whole))
}

// publishDrain closes the drained GPUs at once. Those that are no longer drained open at the next reconcile.
func (f *Fleet) publishDrain() {
	view := *f.View()
	view.Drained, view.DrainedFor, view.GPUs = f.wholeDrained(), f.saved.DrainedFor, slices.Clone(view.GPUs)
	resuming := refusal.New(refusal.NotReady, "the drain has just been undone, and MPS is starting")
	for i := range view.GPUs {
		g := &view.GPUs[i]
		if g.Draining = f.drained(g.GPU.GPU); g.Draining {
			g.Closed = f.drainRefusal()
		} else if g.Closed != nil && g.Closed.Reason == refusal.Draining {
			g.Closed, view.Starting = resuming, true
		}
	}
	if view.Problem != nil && view.Problem.Reason == refusal.Draining && !view.Drained {
		view.Problem, view.Starting = resuming, true
	}
	f.view.Store(&view)
}

func (f *Fleet) drained(g node.GPU) bool { return f.saved.DrainedFor != "" || f.drainedByOperator(g) }

func (f *Fleet) drainedByOperator(g node.GPU) bool {
	return f.saved.DrainAll || slices.Contains(f.saved.Drained, g.UUID) || slices.Contains(f.saved.Drained, g.Card())
}

func (f *Fleet) wholeDrained() bool {
	gpus := f.saved.Seen.GPUs
	return f.saved.DrainAll || f.saved.DrainedFor != "" ||
		len(gpus) > 0 && !slices.ContainsFunc(gpus, func(g node.GPU) bool { return !f.drained(g) })
}
