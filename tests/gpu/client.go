package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"mpshare.dev/mpshare/internal/size"
)

// The variables of NVIDIA's that trials change.
const (
	envLimit    = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
	envCeiling  = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
	envPriority = "CUDA_MPS_CLIENT_PRIORITY"
	envDevices  = "CUDA_VISIBLE_DEVICES"
)

// CUDA's errors, and ownError for the client's own or its death.
const (
	ownError           = -1
	cudaOutOfMemory    = 2
	cudaUnavailable    = 46
	cudaNotSupported   = 801
	cudaServerNotReady = 807
	cudaMaxClients     = 808
	cudaTerminated     = 810
)

// launch is how to start a client. Its methods return a changed copy.
type launch struct {
	env  map[string]string
	args []string
	// wrapper is a command that starts the client.
	wrapper []string
	// program, if set, takes cuda-client's place once its options have been applied: a path, a name and arguments.
	program []string
	// share, if there is one, admits the client.
	share *share
}

// with sets a variable, or unsets it if the value is empty.
func (l launch) with(name, value string) launch {
	l.env = maps.Clone(l.env)
	delete(l.env, name)
	if value != "" {
		l.env[name] = value
	}
	return l
}

// withArgs adds options of cuda-client's.
func (l launch) withArgs(args ...string) launch {
	l.args = slices.Concat(l.args, args)
	return l
}

// prepare returns the launch's command.
func (m *machine) prepare(ctx context.Context, l launch) *exec.Cmd {
	argv := slices.Concat(l.wrapper, []string{m.program("cuda-client")}, l.args, []string{"--"}, l.program)
	cmd := m.command(ctx, argv[0], argv[1:]...)
	for name, value := range l.env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd
}

// reply is a line from cuda-client. A command fills only its own fields.
type reply struct {
	Call      string          `json:"call"`
	Code      int             `json:"code"`
	Error     string          `json:"error"`
	UUID      string          `json:"uuid"`
	SMs       int             `json:"sms"`
	MPS       bool            `json:"mps"`
	Free      size.MiB        `json:"freeMiB"`
	Total     size.MiB        `json:"totalMiB"`
	Filled    size.MiB        `json:"filledMiB"`
	Spans     []span          `json:"spans"`
	Latencies []time.Duration `json:"latencies"`
	Elapsed   time.Duration   `json:"elapsed"`
	FD        int             `json:"fd"`
}

func (r reply) failed() bool { return r.Code != 0 }

func (r reply) String() string {
	switch r.Code {
	case 0:
		return "success"
	case ownError:
		return r.Error
	}
	return fmt.Sprintf("%s: %s (%d)", r.Call, r.Error, r.Code)
}

// client is a running cuda-client. Once its trial has failed, its methods do nothing.
type client struct {
	process
	t      *trial
	pid    int
	input  io.WriteCloser
	output *os.File
	lines  *bufio.Reader
	stderr syncBuffer
	// asked is its latest command.
	asked string
	// uuid and context are what it saw as it connected.
	uuid    string
	context reply
}

// syncBuffer is a buffer that can be read while it is written.
type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *syncBuffer) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *syncBuffer) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.TrimSpace(t.text.String())
}

// spawn starts a client, which has yet to touch the driver.
func (t *trial) spawn(l launch) *client {
	c := &client{t: t}
	if t.err != nil || !t.ok(c.start(l)) {
		return c
	}
	t.clients = append(t.clients, c)
	if hello := c.receive(); hello.Call == "set-up" {
		t.skip("this machine doesn't let the client change its mounts or its user: " + hello.Error)
	} else {
		c.require(hello)
	}
	if l.share != nil {
		l.share.admit(c)
	}
	return c
}

func (c *client) start(l launch) (err error) {
	cmd := c.t.prepare(context.Background(), l)
	output, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	c.output, c.lines, cmd.Stdout, cmd.Stderr = output, bufio.NewReader(output), theirs, &c.stderr
	if c.input, err = cmd.StdinPipe(); err != nil {
		return err
	}
	if c.process, err = start(cmd); err == nil {
		c.pid = cmd.Process.Pid
	}
	return err
}

// connect starts a client, and has it make a context.
func (t *trial) connect(l launch) *client {
	c := t.spawn(l)
	c.require(c.tryContext())
	return c
}

// worker is a client that can run kernels.
func (t *trial) worker(l launch) *client {
	c := t.connect(l)
	c.must("load")
	return c
}

func (c *client) tryContext() reply {
	opened := c.try("open")
	if opened.failed() {
		return opened
	}
	c.uuid, c.context = opened.UUID, c.try("context")
	return c.context
}

// send gives a command without waiting for its reply. Its numbers follow its name.
func (c *client) send(name string, numbers ...int64) {
	if c.t.err == nil {
		for _, number := range numbers {
			name += fmt.Sprint(" ", number)
		}
		c.asked = name
		_, _ = io.WriteString(c.input, name+"\n") // If it has ended, receive says so.
	}
}

// receive returns the next reply. A client's death is a reply too; its silence fails the trial.
func (c *client) receive() reply {
	if c.t.err != nil {
		return reply{Code: ownError}
	}
	_ = c.output.SetReadDeadline(time.Now().Add(replyTimeout)) // A pipe always takes one.
	defer context.AfterFunc(c.t.ctx, func() { _ = c.output.SetReadDeadline(time.Now()) })()
	line, err := c.lines.ReadBytes('\n')
	var r reply
	switch {
	case errors.Is(err, io.EOF) && c.endsWithin(waitTimeout):
		return reply{Code: ownError, Error: strings.TrimSpace(fmt.Sprintf("the client ended (%s) %s", c.ProcessState, &c.stderr))}
	case err != nil:
		c.t.ok(fmt.Errorf("a CUDA client did not answer %q: %w", c.asked, cmp.Or(context.Cause(c.t.ctx), err)))
		return reply{Code: ownError}
	case json.Unmarshal(line, &r) != nil:
		c.t.ok(fmt.Errorf("a CUDA client answered %.200q", line))
	case r.Code == ownError:
		poll(c.t.ctx, func() bool { r.Error = c.stderr.String(); return r.Error != "" }) // It comes by another pipe.
	}
	return r
}

// silentFor reports whether no reply comes for so long.
func (c *client) silentFor(d time.Duration) bool {
	if c.t.err != nil {
		return false
	}
	_ = c.output.SetReadDeadline(time.Now().Add(d)) // A pipe always takes one.
	_, err := c.lines.Peek(1)
	return errors.Is(err, os.ErrDeadlineExceeded)
}

// try runs a command that may fail.
func (c *client) try(name string, numbers ...int64) reply {
	c.send(name, numbers...)
	return c.receive()
}

// must runs a command whose failure fails the trial.
func (c *client) must(name string, numbers ...int64) reply { return c.require(c.try(name, numbers...)) }

func (c *client) require(r reply) reply {
	switch {
	case r.Call == "cuModuleLoadDataEx" && r.Code == cudaNotSupported:
		c.t.skip("this driver runs no kernels: " + r.String())
	case r.Code == ownError:
		c.t.ok(errors.New(r.Error))
	case r.failed():
		c.t.ok(errors.New(strings.TrimSpace(r.String() + " " + c.stderr.String())))
	}
	return r
}

// together gives all of the clients one command at once.
func together(clients []*client, name string, numbers ...int64) []reply {
	for _, c := range clients {
		c.send(name, numbers...)
	}
	replies := make([]reply, len(clients))
	for i, c := range clients {
		replies[i] = c.require(c.receive())
	}
	return replies
}

// stopClients lets each client finish its command and leave, which is safe for its neighbours.
func stopClients(clients ...*client) {
	var all sync.WaitGroup
	for _, c := range clients {
		if c.pid == 0 {
			continue
		}
		all.Go(func() {
			_ = c.input.Close()
			_ = c.output.Close()
			c.endsWithin(replyTimeout) // PyTorch can be that long over a command, and a kill might catch it in mid-kernel.
			c.reap()
		})
	}
	all.Wait()
}
