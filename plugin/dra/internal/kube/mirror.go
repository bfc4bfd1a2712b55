package kube

import (
	"context"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"mpshare.dev/mpshare/internal/wait"
)

// Mirror is a cache of one kind of object.
type Mirror[T runtime.Object] struct {
	store cache.Store
	// changes counts the changes to it.
	changes *atomic.Int64
}

// Follow returns once the mirror is full. It rings bell, if there is one, at each change.
func Follow[T runtime.Object](ctx context.Context, client cache.Getter, resource string, kind T, labels, fields string, trigger wait.Trigger) Mirror[T] {
	m := Mirror[T]{changes: new(atomic.Int64)}
	note := func(any) { m.changes.Add(1); trigger.Fire() }
	var informer cache.Controller
	m.store, informer = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewFilteredListWatchFromClient(client, resource, metav1.NamespaceAll, func(options *metav1.ListOptions) {
			options.LabelSelector, options.FieldSelector = labels, fields
		}),
		ObjectType: kind,
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: note, DeleteFunc: note, UpdateFunc: func(_, next any) { note(next) }},
	})
	go informer.RunWithContext(ctx)
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
	return m
}

// List returns the objects, which callers must not change.
func (m Mirror[T]) List() []T {
	var objects []T
	for _, object := range m.store.List() {
		objects = append(objects, object.(T))
	}
	return objects
}

// Get returns one of them.
func (m Mirror[T]) Get(namespace, name string) (T, bool) {
	object, _, _ := m.store.GetByKey(namespace + "/" + name) // A store in memory can't fail.
	typed, found := object.(T)
	return typed, found
}

// Changes grows with each change.
func (m Mirror[T]) Changes() int64 { return m.changes.Load() }
