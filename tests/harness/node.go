package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/api"
)

// Patience bounds every wait. Only a failing test spends it.
const Patience = 2 * time.Minute

// Node is the node that a test is on.
type Node struct {
	// CRI is containerd, for what the harness doesn't cover.
	CRI cri.RuntimeServiceClient
	// API is mpsd.
	API *api.Client
	// SystemdCgroups names pods' cgroups as kubelet does for the systemd driver.
	SystemdCgroups bool

	t *testing.T
}

// Attach returns the node that this process is on. Run calls it for a node of its own making.
func Attach(t *testing.T) *Node {
	// Like kubelet, calls wait for a containerd that is restarting.
	conn, err := grpc.NewClient("unix:///run/containerd/containerd.sock",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return &Node{CRI: cri.NewRuntimeServiceClient(conn), API: api.NewClient(api.DefaultSocket), t: t}
}

// Subtest runs body as a subtest on the same node.
func (n *Node) Subtest(name string, body func(t *testing.T, n *Node)) {
	n.t.Helper()
	n.t.Run(name, func(t *testing.T) {
		sub := *n
		sub.t = t
		body(t, &sub)
	})
}

// Context ends after Patience, or with the test.
func (n *Node) Context() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	n.t.Cleanup(cancel)
	return ctx
}

// Eventually waits until the assertions that check makes on c all hold.
func (n *Node) Eventually(check func(c *assert.CollectT)) {
	n.t.Helper()
	require.EventuallyWithT(n.t, check, Patience, 25*time.Millisecond)
}

// Until waits until done returns true. what completes "waiting until".
func (n *Node) Until(what string, done func() bool) {
	n.t.Helper()
	for start := time.Now(); !done(); time.Sleep(min(10*time.Millisecond+time.Since(start)/10, time.Second)) {
		require.Less(n.t, time.Since(start), Patience, "gave up waiting until %s", what)
	}
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Output is all that it printed.
func (r Result) Output() string { return r.Stdout + r.Stderr }

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\n%s", r.Code, r.Output())
}

// Exec runs a program on the node, such as mpshare, crictl or kubectl. Any exit status is a result.
func (n *Node) Exec(name string, args ...string) Result {
	n.t.Helper()
	return n.ExecInput("", name, args...)
}

// ExecInput is Exec with standard input.
func (n *Node) ExecInput(stdin, name string, args ...string) Result {
	n.t.Helper()
	var stdout, stderr bytes.Buffer
	ctx := n.Context()
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	cmd.WaitDelay = time.Second // It may leave a daemon holding the pipes.
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		require.NoError(n.t, errors.Join(err, ctx.Err()), "%s\n%s%s", cmd, &stdout, &stderr)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Must runs a program that has to succeed, and returns its standard output.
func (n *Node) Must(name string, args ...string) string {
	n.t.Helper()
	result := n.Exec(name, args...)
	require.Zero(n.t, result.Code, "%s %q: %s", name, args, result)
	return result.Stdout
}

// Fault stages a fault in the simulator: the arguments are those of "gpusim fault".
func (n *Node) Fault(args ...string) {
	n.t.Helper()
	n.Must("gpusim", append([]string{"fault"}, args...)...)
}

// InstallDriver installs the driver on a node that started with NoDriver. The flags are those of "gpusim install".
func (n *Node) InstallDriver(flags ...string) {
	n.t.Helper()
	n.Must("gpusim", append([]string{"install", "--gpus", "/run/testnode/gpus.yaml"}, flags...)...)
}
