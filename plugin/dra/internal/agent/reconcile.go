package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mpshare.dev/mpshare/internal/api"
)

// reconcile makes mpsd's claims those that kubelet has prepared: mpsd may have lost its ledger, or have
// been away when one was unprepared. It returns mpsd's status, if there is one. That may
// lag behind, which at worst repeats an idempotent call.
func (d *driver) reconcile(ctx context.Context) (api.Status, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	status, err := d.status()
	if err != nil {
		return status, err
	}
	for _, share := range status.Shares {
		if _, wanted := d.prepared.claims[share.Claim]; share.Claim != "" && !wanted {
			err = errors.Join(err, d.mpsd.Unprepare(ctx, api.UnprepareRequest{Claim: share.Claim}))
		}
	}
	for uid, stored := range d.prepared.claims {
		if slices.ContainsFunc(status.Shares, func(share api.ShareStatus) bool { return share.Claim == uid }) || revoked(stored, status) {
			continue
		}
		booking := stored.request()
		if _, failed := d.mpsd.Prepare(ctx, booking); failed != nil && err == nil {
			err = fmt.Errorf("book %s again: %w", booking.Holder, failed)
		}
	}
	return status, err
}

// revoked reports whether a claim has no share and one of its GPUs takes none, as after a forced drain. mpsd would only refuse it.
func revoked(booking record, status api.Status) bool {
	uuids := slices.Concat(slices.Collect(maps.Values(booking.GPUs))...)
	return !slices.ContainsFunc(status.Shares, func(share api.ShareStatus) bool { return share.ID == booking.Holder.ID }) &&
		slices.ContainsFunc(status.GPUs, func(g api.GPUStatus) bool { return g.Closed != nil && slices.Contains(uuids, g.UUID) })
}

// audit forgets the claims that the cluster has taken back. A kubelet that has lost its own record never unprepares them.
func (d *driver) audit(ctx context.Context) error {
	d.mu.Lock()
	prepared := d.prepared.claims // It is replaced, and never changed.
	d.mu.Unlock()
	for uid, booking := range prepared {
		c, err := d.client.ResourceV1().ResourceClaims(booking.Holder.Namespace).Get(ctx, booking.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && string(c.UID) != uid {
			d.mu.Lock()
			err = d.prepared.remove(uid)
			d.mu.Unlock()
		}
		if err != nil {
			return fmt.Errorf("check that claim %s/%s is still there: %w", booking.Holder.Namespace, booking.Name, err)
		}
	}
	return nil
}
