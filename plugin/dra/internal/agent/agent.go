// Package agent is mpshare-dra's part on each node. It publishes what mpsd has, books what the
// scheduler chose, and tells pods of their grants and overruns.
package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/client-go/kubernetes"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

const (
	pollEvery   = time.Second
	auditEvery  = time.Minute
	callTimeout = 10 * time.Second
)

// Options are the agent's flags.
type Options struct {
	Mode                     kube.Mode
	Node, Socket, KubeletDir string
}

type agent struct {
	Options
	client kubernetes.Interface
	mpsd   *api.Client
	events *kube.Events
	log    logrus.FieldLogger
}

// Run serves until ctx ends. What it has published stays, so that a restart disturbs nothing.
func Run(ctx context.Context, client kubernetes.Interface, options Options, log logrus.FieldLogger) error {
	if options.Node == "" {
		return errors.New("the node has no name; set NODE_NAME, or give -node")
	}
	a := &agent{options, client, api.NewClient(options.Socket), &kube.Events{Client: client, Log: log, Host: options.Node}, log}
	mode, err := options.Mode.Resolve(ctx, a.probe)
	if err != nil {
		return err
	}
	var publish func(context.Context) error
	if mode == kube.Totals {
		publish = startTotals(ctx, a).publish
	} else {
		d, err := startDriver(ctx, a)
		if err != nil {
			return err
		}
		defer d.slices.Stop()
		defer d.helper.Stop()
		publish = d.publish
		go a.repeat(ctx, auditEvery, d.audit)
	}
	log.WithField("mode", mode).Info("started")
	go a.repeat(ctx, pollEvery, a.tell)
	a.repeat(ctx, pollEvery, publish)
	return nil
}

// repeat calls step until ctx ends, and logs each failure that differs from the last.
func (a *agent) repeat(ctx context.Context, every time.Duration, step func(context.Context) error) {
	var last string
	for going := true; going; going = wait.Sleep(ctx, every) {
		bounded, cancel := context.WithTimeout(ctx, callTimeout)
		err := step(bounded)
		cancel()
		if now := fmt.Sprint(err); now != last && ctx.Err() == nil {
			if last = now; err != nil {
				a.log.WithError(err).Warn("will try again")
			}
		}
	}
}
