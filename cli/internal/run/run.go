// Package run runs a plain host command in a share.
//
// Three processes take part. The front is the one that the user started: it books the
// share, passes signals on, and stops and ends as the command does. Its child, the keeper,
// stands for the share in mpsd, which knows a process's share by its ancestors. So the
// keeper adopts orphans, and stays until the last of them has ended, however long after
// the front that is. Its child is the command. All three are in the caller's process group,
// so pipelines and the terminal work as they would for the command alone.
package run

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/spelling"
)

// The exit statuses that are not the command's own, as env and timeout have them.
const (
	StatusFailed    = 125
	StatusCannotRun = 126
	StatusNotFound  = 127
)

// Options say what to run, and in what share.
type Options struct {
	Socket string
	// Annotations are the request.
	Annotations map[string]string
	// Name is the share's name in status. Empty means the command's.
	Name    string
	User    User
	Command []string
}

// Run runs the command and returns its exit status. If a signal ended the command,
// the same signal ends this process. An error means that the command did not run.
func Run(ctx context.Context, options Options) (int, error) {
	path, err := options.User.lookPath(options.Command[0])
	if err != nil {
		return notRunnable(options.Command[0], err)
	}
	if options.Name == "" {
		options.Name = filepath.Base(path)
	}
	s := share{client: api.NewClient(options.Socket), holder: api.Holder{Kind: api.KindProcess, ID: rand.Text(), Name: options.Name}}

	// Caught from here on, so that none falls between the booking and the command's start.
	signals := catchSignals()
	defer signal.Stop(signals)
	starting, started := signal.NotifyContext(ctx, unignored(endingSignals...)...)
	k, grant, err := s.take(starting, options)
	interrupted := starting.Err() != nil && ctx.Err() == nil
	started()
	if err != nil {
		s.release(ctx)
		for interrupted {
			if sig := (<-signals).(syscall.Signal); slices.Contains(endingSignals, sig) {
				return dieOf(sig), nil
			}
		}
		return StatusFailed, err
	}
	env := edits.SetEnv(options.User.environment(os.Environ()), grant.Edits.Env)
	return k.run(job{Path: path, Args: options.Command, Env: env, User: options.User.Credential, Mounts: grant.Edits.Mounts}, signals)
}

// share is one booking.
type share struct {
	client *api.Client
	holder api.Holder
}

// take books the share, and returns a keeper that mpsd has admitted to it.
func (s share) take(ctx context.Context, options Options) (*keeper, *edits.Grant, error) {
	// Like a privileged container, a host process has every GPU's device node.
	spec := edits.Container{Privileged: true, UID: &options.User.Credential.Uid}
	grant, err := s.client.BookWithRetry(ctx, api.BookRequest{Holder: s.holder, Annotations: options.Annotations, Container: options.Name, Spec: spec})
	if err != nil {
		return nil, nil, err
	} else if grant == nil {
		return nil, nil, errors.New("mpsd found no request; give --memory or --fraction")
	}
	k, err := startKeeper()
	if err != nil {
		return nil, nil, err
	}
	err = s.client.AdmitWithRetry(ctx, api.AdmitRequest{Holder: s.holder.Key(), Container: api.Container{
		ID: s.holder.ID, Name: options.Name, PID: k.process.Pid, GPUs: grantedGPUs(grant), Spec: spec,
	}})
	if err != nil {
		k.dismiss()
		return nil, nil, err
	}
	return k, grant, nil
}

// release gives back a share that was never used. One that was is freed by its keeper's end.
func (s share) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = s.client.Release(ctx, api.ReleaseRequest{Holder: s.holder}) // Otherwise it expires.
}

func grantedGPUs(grant *edits.Grant) []string {
	for _, variable := range grant.Edits.Env {
		if uuids, ok := strings.CutPrefix(variable, "MPSHARE_GRANTED_GPUS="); ok {
			return strings.Split(uuids, ",")
		}
	}
	return nil
}

func notRunnable(command string, err error) (int, error) {
	name := spelling.Quote(command)
	if errors.Is(err, exec.ErrNotFound) {
		return StatusNotFound, fmt.Errorf(`%s is not on PATH, which sudo may have replaced; give its path, or use: sudo env PATH="$PATH" mpshare run`, name)
	}
	status := StatusCannotRun
	if errors.Is(err, fs.ErrNotExist) {
		status = StatusNotFound
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return status, fmt.Errorf("can't run %s: %w", name, err)
}
