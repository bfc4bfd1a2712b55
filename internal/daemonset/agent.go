package daemonset

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	lookInterval = time.Second
	// drainTimeout covers the grace period of the containers that a forced drain ends.
	drainTimeout = 2 * time.Minute
	// startAllowance is how long an mpsd that has never run may still be about to.
	startAllowance = 30 * time.Second
	// namedHolders keeps a large cluster's reports within one config map.
	namedHolders = 4
)

// AgentOptions say which node the agent looks after.
type AgentOptions struct {
	Release         Release
	Node, Pod       string
	Socket, HostDir string
	// ForceAfter is how long shares may hold up a driver upgrade that is evicting pods. Zero is for ever.
	ForceAfter time.Duration
}

type agent struct {
	AgentOptions
	log     logrus.FieldLogger
	cluster *cluster
	mpsd    *api.Client
	started time.Time

	// These are nil until the API server has answered, and keep their last value while it doesn't.
	operator atomic.Pointer[need]
	request  atomic.Pointer[uninstallRequest]

	evictingSince time.Time
	// waitingFor is the last that was logged, and reported the last that the uninstall hook was told.
	waitingFor string
	reported   report
}

// RunAgent keeps the node drained for as long as the GPU Operator or an uninstall needs that.
// If it is stopped when an uninstall has drained the node, it removes mpshare's files from the host.
func RunAgent(ctx context.Context, options AgentOptions, log logrus.FieldLogger) error {
	c, err := inCluster()
	if err != nil {
		return err
	}
	a := &agent{AgentOptions: options, log: log, cluster: c, mpsd: api.NewClient(options.Socket), started: time.Now()}
	bell := wait.NewTrigger()
	go c.watch(ctx, log, "/api/v1/nodes", a.Node, func(node object) {
		a.operator.Store(new(operatorNeed(node.Metadata.Labels)))
		bell.Fire()
	})
	go c.watch(ctx, log, c.path("configmaps"), a.Release.requestMap(), func(configMap object) {
		a.request.Store(new(uninstallRequest(configMap.Data[requestKey])))
		bell.Fire()
	})
	problems := problemLog{log: log, what: "can't bring the node's drain up to date"}
	for bell.Wait(ctx, lookInterval) {
		problems.note(a.look(ctx, time.Now()))
	}
	if request := a.request.Load(); request == nil || !request.stands(time.Now()) || a.reported != (report{Request: *request}) {
		return nil
	}
	log.Info("removing mpshare's files from the host")
	return removeFromHost(a.HostDir, filepath.Dir(a.Socket))
}

func (a *agent) look(ctx context.Context, now time.Time) error {
	operator, request := a.operator.Load(), a.request.Load()
	switch {
	case request != nil && request.stands(now):
		return a.uninstall(ctx, now, *request)
	case operator == nil || (request == nil && operator.drainFor == ""):
		return nil // A drain that an earlier agent began may still be needed.
	}
	_, err := a.meet(ctx, now, *operator)
	return err
}

// uninstall drains the node, and tells the hook how far that has got.
func (a *agent) uninstall(ctx context.Context, now time.Time, request uninstallRequest) error {
	waitingFor, err := a.meet(ctx, now, need{drainFor: forUninstall})
	switch _, socket := os.Stat(a.Socket); {
	case err == nil:
	case a.reported == report{Request: request}:
		return nil // mpsd is being stopped, and its drain outlasts it.
	case errors.Is(socket, fs.ErrNotExist) && now.Sub(a.started) > startAllowance:
		err = nil // No mpsd has run since the boot, so nothing is held.
	default:
		waitingFor = "mpsd: " + err.Error()
	}
	if latest := (report{Request: request, WaitingFor: waitingFor}); latest != a.reported {
		if err := a.cluster.set(ctx, a.Release.reportMap(), a.Pod, latest.encode()); err != nil {
			return err
		}
		a.reported = latest
	}
	return err
}

// meet makes mpsd's automatic drain match the need, and returns what the need still waits for.
func (a *agent) meet(ctx context.Context, now time.Time, n need) (waitingFor string, err error) {
	if !n.evicting {
		a.evictingSince = time.Time{}
	} else if a.evictingSince.IsZero() {
		a.evictingSince = now
	}
	asking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	status, err := a.mpsd.Status(asking)
	if err != nil {
		return "", err
	}
	switch {
	case n.drainFor == "" && status.DrainedFor == "":
		return "", nil
	case n.drainFor == "":
		a.log.WithField("for", status.DrainedFor).Info("the drain is no longer needed")
		return "", a.drain(ctx, api.DrainRequest{For: status.DrainedFor, Undo: true})
	case n.drainFor != status.DrainedFor:
		a.log.WithField("for", n.drainFor).Info("draining the node")
		a.waitingFor = "the drain to begin"
		return a.waitingFor, a.drain(ctx, api.DrainRequest{For: n.drainFor})
	case n.evicting && a.ForceAfter > 0 && now.Sub(a.evictingSince) >= a.ForceAfter && len(status.Shares) > 0:
		a.log.WithField("holders", heldBy(status)).Warn("ending the containers that hold up the driver upgrade")
		return heldBy(status), a.drain(ctx, api.DrainRequest{For: n.drainFor, Force: true})
	}
	if waitingFor = heldBy(status); waitingFor != a.waitingFor {
		if a.waitingFor = waitingFor; waitingFor == "" {
			a.log.Info("mpshare has let go of the driver")
		} else {
			a.log.WithField("for", waitingFor).Info("waiting")
		}
	}
	return waitingFor, nil
}

func (a *agent) drain(ctx context.Context, request api.DrainRequest) error {
	ctx, cancel := context.WithTimeout(ctx, drainTimeout)
	defer cancel()
	_, err := a.mpsd.Drain(ctx, request)
	return err
}

// heldBy says what keeps a drained mpsd on the driver. It is empty once mpsd has let go.
func heldBy(status api.Status) string {
	var holders []string
	for _, share := range status.Shares {
		holders = append(holders, share.Holder().String())
	}
	if holders = slices.Compact(holders); len(holders) > namedHolders {
		return fmt.Sprintf("%s and %d more", strings.Join(holders[:namedHolders], ", "), len(holders)-namedHolders)
	}
	if len(holders) == 0 && (status.Starting || status.DriverRoot != "" || len(status.Pools) > 0) {
		return "mpsd to let go of the driver"
	}
	return strings.Join(holders, ", ")
}
