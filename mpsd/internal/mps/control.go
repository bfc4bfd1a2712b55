package mps

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/edits"
)

// exchangeTimeout bounds every exchange, as a frozen daemon hangs its callers.
const exchangeTimeout = 3 * time.Second

// terminateTimeout is longer, as terminate_client waits for the client's work to stop.
const terminateTimeout = 10 * time.Second

// These two are the daemon's failures. Any other, such as a front end that can't be run, says nothing of it.
var (
	errTimeout  = errors.New("the MPS control daemon did not answer in time")
	errNoDaemon = errors.New("the MPS control daemon can't be reached")
)

// The states of a server. stateUnknown is that of every server on drivers before 550.
const (
	stateActive  = "ACTIVE"
	stateFault   = "FAULT"
	stateUnknown = "unknown"
)

// control speaks to a daemon through NVIDIA's front end, which reports errors as
// replies and still exits 0. So every reply is parsed.
type control struct {
	program string
	env     []string
	timeout time.Duration
}

// withPipeDir returns a control for the daemon whose sockets are in dir.
func (c control) withPipeDir(dir string) control {
	c.env = append([]string{edits.EnvPipeDirectory + "=" + dir}, c.env...)
	return c
}

func (c control) run(ctx context.Context, command string) (string, error) {
	bounded, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	cmd := exec.CommandContext(bounded, c.program)
	cmd.Env, cmd.Stdin, cmd.WaitDelay = c.env, strings.NewReader(command+"\n"), time.Second
	output, err := cmd.CombinedOutput()
	reply := strings.TrimSpace(string(output))
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil:
		return "", ctx.Err()
	case bounded.Err() != nil:
		return "", errTimeout
	case strings.Contains(reply, "Cannot find MPS control daemon"):
		return "", errNoDaemon
	}
	return "", fmt.Errorf("MPS's %s: %w: %q", command, err, reply)
}

// runExpecting sends a command that succeeds with the reply want.
func (c control) runExpecting(ctx context.Context, command, want string) error {
	reply, err := c.run(ctx, command)
	if err == nil && reply != want {
		err = fmt.Errorf("MPS answered %q to %s", reply, command)
	}
	return err
}

func (c control) pids(ctx context.Context, command string) ([]int, error) {
	reply, err := c.run(ctx, command)
	if err != nil {
		return nil, err
	}
	return parsePIDs(reply)
}

func parsePIDs(reply string) ([]int, error) {
	var pids []int
	for field := range strings.FieldsSeq(reply) {
		pid, err := strconv.ParseUint(field, 10, 31)
		if err != nil {
			return nil, fmt.Errorf("MPS answered %q, which is no list of processes", reply)
		}
		pids = append(pids, int(pid))
	}
	return pids, nil
}

func (c control) servers(ctx context.Context) ([]int, error) { return c.pids(ctx, "get_server_list") }

func (c control) clients(ctx context.Context, server int) ([]int, error) {
	return c.pids(ctx, fmt.Sprint("get_client_list ", server))
}

func (c control) serverState(ctx context.Context, server int) (string, error) {
	reply, err := c.run(ctx, fmt.Sprint("get_server_status ", server))
	if strings.HasPrefix(reply, "Unknown command") {
		return stateUnknown, nil
	}
	return reply, err
}

func (c control) startServer(ctx context.Context, uid uint32) error {
	return c.runExpecting(ctx, fmt.Sprint("start_server -uid ", uid), "")
}

func (c control) shutdownServer(ctx context.Context, server int) error {
	return c.runExpecting(ctx, fmt.Sprint("shutdown_server ", server), "")
}

func (c control) terminateClient(ctx context.Context, server, client int) error {
	c.timeout = terminateTimeout
	return c.runExpecting(ctx, fmt.Sprintf("terminate_client %d %d", server, client), "0")
}
