package main

import (
	"context"
	"errors"
	"os"
	"syscall"

	"mpshare.dev/mpshare/internal/edits"
)

// startPlainMPS starts MPS as NVIDIA's guide has it, but leaves the compute mode alone.
// It returns once a client has been served, with the launch of another.
// The daemon gets the commands before it starts a server.
func (t *trial) startPlainMPS(commands ...string) (l launch, stop func()) {
	dir := t.path("plain")
	l, stop = launch{env: map[string]string{edits.EnvPipeDirectory: dir}}, func() {}
	cmd, err := t.control(context.Background(), dir, "-f")
	if !t.ok(err) || !t.ok(os.MkdirAll(dir, 0o755)) {
		return l, stop
	}
	cmd.Env = append(cmd.Env, envDevices+"="+t.found.UUID, "CUDA_MPS_LOG_DIRECTORY="+dir)
	daemon, err := t.startLogged(cmd, "plain-mps")
	if !t.ok(err) {
		return l, stop
	}
	if !t.eventually(func() bool { _, err := t.askMPS(t.ctx, dir, "get_server_list"); return err == nil }) {
		t.ok(errors.New("the control daemon did not start; see " + t.report.logPath("plain-mps")))
	}
	for _, command := range commands {
		_, err := t.askMPS(t.ctx, dir, command)
		t.ok(err)
	}
	first := t.connect(l)
	// A client that missed the daemon would be time-sliced, and say nothing.
	if servers, _ := t.askMPS(t.ctx, dir, "get_server_list"); servers == "" {
		t.ok(errors.New("the client did not use MPS; see " + t.report.logPath("plain-mps")))
	}
	stopClients(first)
	return l, func() { t.stopPlainMPS(daemon, dir) }
}

func (t *trial) stopPlainMPS(daemon process, dir string) {
	stopClients(t.clients...)
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	_, _ = t.askMPS(ctx, dir, "quit -t 2") // What doesn't quit is killed, with its server.
	if !daemon.endsWithin(waitTimeout) {
		_ = syscall.Kill(-daemon.Process.Pid, syscall.SIGKILL)
	}
	poll(ctx, func() bool { view, err := t.askNVML(ctx, t.found.UUID); return err != nil || len(view.Compute) == 0 })
}
