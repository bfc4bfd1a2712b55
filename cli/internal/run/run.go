// Package run runs a plain host command in a share.
//
// Three processes take part. The launcher is the one that the user started: it books the share, passes
// signals on, and stops and ends as the command does. Its child, the keeper, stands for the share in mpsd,
// which knows a process's share by its ancestors. So the keeper adopts orphans, and stays until the last
// of them has ended, however long after the launcher that is. Its child is the command. All three are in
// the caller's process group, so pipelines and the terminal work as they would for the command alone.
package run

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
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

// daemon is what a run needs of mpsd.
type daemon interface {
	BookWithRetry(ctx context.Context, req api.BookRequest) (*edits.Grant, error)
	AdmitWithRetry(ctx context.Context, req api.AdmitRequest) error
	Release(ctx context.Context, req api.ReleaseRequest) error
}

type launcher struct {
	Options
	mpsd daemon
	// cloneFlags are the keeper's new namespaces.
	cloneFlags uintptr
}

// Run runs the command and returns its exit status. If a signal ended the command,
// the same signal ends this process. An error means that the command did not run.
func Run(ctx context.Context, options Options) (int, error) {
	return launcher{options, api.NewClient(options.Socket), syscall.CLONE_NEWNS}.run(ctx)
}

func (l launcher) run(ctx context.Context) (int, error) {
	path, err := l.User.lookPath(l.Command[0])
	if err != nil {
		return execFailure(l.Command[0], err)
	}
	holder := api.Holder{Kind: api.KindProcess, ID: rand.Text(), Name: cmp.Or(l.Name, filepath.Base(path))}

	// Caught from here on, so that none falls between the booking and the command's start.
	signals := catchSignals()
	defer signal.Stop(signals)
	starting, started := signal.NotifyContext(ctx, withoutIgnored(cancelSignals...)...)
	k, grant, err := l.acquire(starting, holder)
	interrupted := starting.Err() != nil && ctx.Err() == nil
	started()
	if err != nil {
		l.release(ctx, holder)
		if interrupted {
			return exitBySignal(firstCancelSignal(signals)), nil
		}
		return StatusFailed, err
	}
	env := edits.SetEnv(l.User.environment(os.Environ()), grant.Edits.Env)
	return k.run(job{Path: path, Args: l.Command, Env: env, User: l.User.Credential, Mounts: grant.Edits.Mounts}, signals)
}

// acquire books the share, and returns a keeper that mpsd has admitted to it.
func (l launcher) acquire(ctx context.Context, holder api.Holder) (*keeper, *edits.Grant, error) {
	// Like a privileged container, a host process has every GPU's device node.
	spec := edits.Container{Privileged: true, UID: &l.User.Credential.Uid}
	grant, err := l.mpsd.BookWithRetry(ctx, api.BookRequest{Holder: holder, Annotations: l.Annotations, Container: holder.Name, Spec: spec})
	switch {
	case err != nil:
		return nil, nil, err
	case grant == nil:
		return nil, nil, errors.New("mpsd found no request; give --memory or --fraction")
	}
	k, err := startKeeper(l.cloneFlags)
	if err != nil {
		return nil, nil, err
	}
	container := api.Container{ID: holder.ID, Name: holder.Name, PID: k.process.Pid, GPUs: grant.GPUs, Spec: spec}
	if err := l.mpsd.AdmitWithRetry(ctx, api.AdmitRequest{Holder: holder.Key(), Container: container}); err != nil {
		k.close()
		return nil, nil, err
	}
	return k, grant, nil
}

// release gives back a share that was never used. One that was is freed by its keeper's end.
func (l launcher) release(ctx context.Context, holder api.Holder) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = l.mpsd.Release(ctx, api.ReleaseRequest{Holder: holder}) // Otherwise it expires.
}

func execFailure(command string, err error) (int, error) {
	name := spelling.Quote(command)
	if errors.Is(err, exec.ErrNotFound) {
		return StatusNotFound, fmt.Errorf(`%s is not on PATH, which sudo may have replaced; `+
			`give its path, or use: sudo env PATH="$PATH" mpshare run`, name)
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
