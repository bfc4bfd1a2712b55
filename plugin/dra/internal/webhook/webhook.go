// Package webhook is mpshare-dra's part in the cluster. At admission it refuses malformed requests, and
// gives a pod what the scheduler counts: a claim, or without DRA an extended resource. Afterwards it looks
// after the claims' templates, and pods that their node refuses. Replicas need no leader: every step is idempotent.
package webhook

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	stdlog "log"
	"net"
	"net/http"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/configfile"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

const (
	// tendEvery is the longest between two looks at the pods, and tendGap the shortest.
	tendEvery = 2 * time.Second
	tendGap   = 200 * time.Millisecond
	// lingerFor keeps answering after a signal, until the Service has dropped this replica.
	lingerFor = 5 * time.Second
)

// Options are the webhook's flags.
type Options struct {
	Mode                kube.Mode
	ConfigFile, Address string
	// Secret, in Namespace, keeps its certificate.
	Secret, Namespace string
	// Configuration names its MutatingWebhookConfiguration.
	Configuration string
	// EvictAfter is how long a node may refuse a pod, without DRA. Zero means for ever.
	EvictAfter time.Duration
}

type webhook struct {
	Options
	client   kubernetes.Interface
	config   config.Config
	cluster  *cluster
	refusals *refusals
	nudger   nudger
	// missing has when each waiting pod was first seen without its claim. Only tend uses it.
	missing map[types.UID]time.Time
	events  *kube.Events
	log     *logrus.Logger
}

// Run serves until ctx ends. It listens only once it can answer.
func Run(ctx context.Context, client kubernetes.Interface, options Options, log *logrus.Logger) (err error) {
	if options.Secret == "" || options.Namespace == "" || options.Configuration == "" {
		return errors.New("give -secret, -namespace and -configuration")
	}
	w := &webhook{
		Options: options, client: client, refusals: newRefusals(), missing: map[types.UID]time.Time{},
		events: &kube.Events{Client: client, Log: log}, log: log,
	}
	if w.config, err = configfile.Load(options.ConfigFile); err != nil {
		return err
	}
	if w.Mode, err = options.Mode.Resolve(ctx, w.probe); err != nil {
		return err
	}
	if w.cluster, err = watch(ctx, client, w.Mode); err != nil {
		return err
	}
	keys := &certificate{Options: options, client: client}
	for err := keys.refresh(ctx); err != nil; err = keys.refresh(ctx) {
		log.WithError(err).Warn("waiting for a certificate")
		if !wait.Sleep(ctx, time.Second) {
			return nil
		}
	}
	go func() {
		for wait.Sleep(ctx, refreshEvery) {
			w.warn(ctx, keys.refresh(ctx))
		}
	}()
	go w.tend(ctx)
	return w.serve(ctx, keys)
}

func (w *webhook) tend(ctx context.Context) {
	for wait.Sleep(ctx, tendGap) && w.cluster.changed.Wait(ctx, tendEvery) {
		err := w.tendRefusals(ctx)
		if w.Mode == kube.DRA {
			err = errors.Join(err, w.tendTemplates(ctx), w.nudge(ctx))
		}
		if w.warn(ctx, err); err != nil {
			wait.Sleep(ctx, tendEvery)
		}
	}
}

func (w *webhook) warn(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		w.log.WithError(err).Warn("will try again")
	}
}

func (w *webhook) serve(ctx context.Context, keys *certificate) error {
	routes := http.NewServeMux()
	routes.HandleFunc("POST /admit", w.serveReview)
	routes.HandleFunc("GET /readyz", func(http.ResponseWriter, *http.Request) {})
	server := &http.Server{
		Handler: routes, ReadTimeout: 30 * time.Second,
		ErrorLog:  stdlog.New(w.log.WriterLevel(logrus.DebugLevel), "", 0),
		TLSConfig: &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return keys.current.Load(), nil }},
	}
	listener, err := net.Listen("tcp", w.Address)
	if err != nil {
		return fmt.Errorf("serve the webhook: %w", err)
	}
	failed := make(chan error, 1)
	go func() { failed <- server.ServeTLS(listener, "", "") }()
	w.log.WithField("mode", w.Mode).Info("started")
	select {
	case err := <-failed:
		return fmt.Errorf("serve the webhook: %w", err)
	case <-ctx.Done():
		server.SetKeepAlivesEnabled(false)
		time.Sleep(lingerFor)
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		return server.Shutdown(grace)
	}
}
