package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// trialTimeout keeps one hang from taking the whole run.
	trialTimeout = 90 * time.Second
	replyTimeout = 40 * time.Second
	// waitTimeout is the longest wait for what should take a second or two.
	waitTimeout  = 15 * time.Second
	pollInterval = 50 * time.Millisecond
)

// notRun is the reason why this machine can't answer a question.
type notRun string

func (n notRun) Error() string { return string(n) }

// trial is one experiment, with the shares and clients that it made. It keeps its first
// error, after which its methods do nothing, so an experiment reads as a list of steps.
type trial struct {
	*machine
	ctx          context.Context
	cancel       context.CancelFunc
	err          error
	clients      []*client
	holders      []api.Holder
	reconfigured bool
}

func (m *machine) newTrial(ctx context.Context, timeout time.Duration) *trial {
	t := &trial{machine: m}
	t.ctx, t.cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("it took over %s", timeout))
	return t
}

// ok records an error, and reports whether the trial has none.
func (t *trial) ok(err error) bool {
	if t.err == nil {
		t.err = err
	}
	return t.err == nil
}

func (t *trial) skip(why string) { t.ok(notRun(why)) }

// end stops the trial's clients, frees its shares and puts mpsd's config back.
func (t *trial) end() {
	t.cancel()
	stopClients(t.clients...)
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for _, holder := range t.holders {
		_ = t.mpsd.Release(ctx, api.ReleaseRequest{Holder: holder}) // The final drain frees what this doesn't.
	}
	if t.reconfigured {
		_ = t.restartMpsd(trialConfig{}) // The next trial reports an mpsd that is missing.
	}
}

// poll reports whether done came true before ctx ended.
func poll(ctx context.Context, done func() bool) bool {
	for !done() {
		if !wait.Sleep(ctx, pollInterval) {
			return false
		}
	}
	return true
}

// eventually reports whether done came true in good time.
func (t *trial) eventually(done func() bool) bool {
	ctx, cancel := context.WithTimeout(t.ctx, waitTimeout)
	defer cancel()
	return poll(ctx, func() bool { return t.err != nil || done() }) && t.err == nil
}

func (t *trial) status() (status api.Status) {
	if t.err == nil {
		var err error
		status, err = t.mpsd.Status(t.ctx)
		t.ok(err)
	}
	return status
}

func (t *trial) nvml() (view nvmlView) {
	if t.err == nil {
		var err error
		view, err = t.askNVML(t.ctx, t.found.UUID)
		t.ok(err)
	}
	return view
}

// mps gives a command to the pool's control daemon, by mpsd's private sockets.
func (t *trial) mps(words ...string) (answer string) {
	if t.err == nil {
		var err error
		answer, err = t.askMPS(t.ctx, t.controlDir(), strings.Join(words, " "))
		t.ok(err)
	}
	return answer
}

// shareSize is the size of an ordinary share: far more than a context, and at most a quarter of the GPU.
func (t *trial) shareSize() size.MiB { return min(4096, t.mpsd.gpu.Usable/4) }

// share is a booking, and the launch that its grant describes.
type share struct {
	launch
	t      *trial
	holder api.Holder
	uuid   string
}

// book books memory on the tested GPU. The other keys come as "compute=25".
func (t *trial) book(memory size.MiB, keys ...string) *share {
	s, err := t.tryBook(append(keys, "memory="+memory.String())...)
	t.ok(err)
	return s
}

func (t *trial) tryBook(keys ...string) (*share, error) {
	s := &share{t: t, holder: api.Holder{Kind: api.KindProcess, ID: rand.Text(), Name: "gpu-kit"}}
	s.launch = launch{env: map[string]string{}, share: s}
	if t.err != nil {
		return s, t.err
	}
	annotations := map[string]string{request.Prefix + "uuid": t.found.UUID}
	for _, pair := range keys {
		key, value, _ := strings.Cut(pair, "=")
		annotations[request.Prefix+key] = value
	}
	t.holders, s.uuid = append(t.holders, s.holder), annotations[request.Prefix+"uuid"]
	// Like a privileged container, a process has every GPU's device node.
	grant, err := t.mpsd.Book(t.ctx, api.BookRequest{
		Holder: s.holder, Annotations: annotations, Container: s.holder.Name, Spec: edits.Container{Privileged: true},
	})
	if err != nil {
		return s, err
	} else if grant == nil {
		return s, errors.New("mpsd gave no grant")
	}
	for _, variable := range grant.Edits.Env {
		name, value, _ := strings.Cut(variable, "=")
		s.env[name] = value
	}
	for _, mount := range grant.Edits.Mounts {
		switch mount.ContainerPath {
		case s.env[edits.EnvPipeDirectory]:
			s.env[edits.EnvPipeDirectory] = mount.HostPath
		case edits.ShmPath:
			s.args = []string{"-s", mount.HostPath}
		}
	}
	return s, nil
}

// admit does for a client what the gate does for a container.
func (s *share) admit(c *client) {
	if s.t.err == nil {
		name := fmt.Sprint("client-", c.pid)
		s.t.ok(s.t.mpsd.Admit(s.t.ctx, api.AdmitRequest{
			Holder: s.holder.Key(), Container: api.Container{ID: name, Name: name, PID: c.pid, GPUs: []string{s.uuid}},
		}))
	}
}

// status is the zero value if mpsd doesn't have the share.
func (s *share) status() api.ShareStatus {
	for _, other := range s.t.status().Shares {
		if other.ID == s.holder.ID {
			return other
		}
	}
	return api.ShareStatus{}
}

// awaitUse waits until accept takes mpsd's figure for the share. It returns the last one, which is -1 if there was none.
func (s *share) awaitUse(accept func(used size.MiB) bool) (used size.MiB, accepted bool) {
	accepted = s.t.eventually(func() bool {
		used = -1
		if parts := s.status().Slices; len(parts) > 0 && parts[0].UsedMiB != nil {
			used = *parts[0].UsedMiB
		}
		return used >= 0 && accept(used)
	})
	return used, accepted
}

func atLeast(least size.MiB) func(size.MiB) bool {
	return func(used size.MiB) bool { return used >= least }
}

func (s *share) release() {
	if s.t.err == nil {
		s.t.ok(s.t.mpsd.Release(s.t.ctx, api.ReleaseRequest{Holder: s.holder}))
	}
}
