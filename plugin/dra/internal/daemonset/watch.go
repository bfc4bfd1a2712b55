package daemonset

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

type watchFunc func(context.Context, metav1.ListOptions) (watch.Interface, error)

// watchObject calls seen with one object as it is, and after each change, until ctx ends.
// An informer would also need the right to list, which the chart doesn't grant.
func watchObject[T metav1.Object](ctx context.Context, log logrus.FieldLogger, start watchFunc, name string, seen func(T)) {
	// Start from the server's cache. On an older etcd, asking for the very latest times out while nothing changes.
	options := metav1.SingleObject(metav1.ObjectMeta{Name: name, ResourceVersion: "0"})
	watchOnce := func() error {
		events, err := start(ctx, options)
		if err != nil {
			return err
		}
		defer events.Stop()
		for event := range events.ResultChan() {
			if event.Type == watch.Error {
				return apierrors.FromObject(event.Object)
			}
			seen(event.Object.(T))
		}
		return nil
	}
	var failures service.ErrorLog
	for err := watchOnce(); wait.Sleep(ctx, 2*time.Second); err = watchOnce() {
		failures.Warn(log, err, "can't watch "+name)
	}
}
