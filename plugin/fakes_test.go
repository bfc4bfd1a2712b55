package plugin

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	nri "github.com/containerd/nri/pkg/adaptation"
	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/require"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
)

func TestMain(m *testing.M) {
	logrus.SetOutput(io.Discard) // NRI logs each step there.
	m.Run()
}

// fakeMPSD grants every booking, and answers every restore with restoreRefusal.
type fakeMPSD struct {
	restoreRefusal *refusal.Error
	// frozen leaves bookings unanswered.
	frozen   bool
	restores chan api.RestoreRequest
	sessions chan struct{}
	server   *http.Server
}

func (m *fakeMPSD) start(t *testing.T, socket string) *fakeMPSD {
	t.Helper()
	m.restores, m.sessions = make(chan api.RestoreRequest, 100), make(chan struct{}, 100)
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	m.server = &http.Server{Handler: m}
	go func() { _ = m.server.Serve(listener) }()
	t.Cleanup(func() { _ = m.server.Close() })
	return m
}

func (m *fakeMPSD) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	switch r.URL.Path {
	case api.RouteSession:
		m.sessions <- struct{}{}
		<-r.Context().Done()
	case api.RouteBook:
		if m.frozen {
			<-r.Context().Done()
		}
		_ = json.NewEncoder(w).Encode(api.BookReply{Grant: &edits.Grant{
			GPUs: []string{"GPU-a"}, Devices: []string{"nvidia.com/gpu=GPU-a"},
			Edits: cdi.ContainerEdits{Env: []string{"MPSHARE_GRANTED_MEMORY=4096"}},
		}})
	case api.RouteRestore:
		var req api.RestoreRequest
		_ = json.Unmarshal(body, &req)
		m.restores <- req
		if m.restoreRefusal != nil {
			w.WriteHeader(http.StatusConflict)
		}
		_ = json.NewEncoder(w).Encode(m.restoreRefusal)
	default:
		fmt.Fprint(w, "{}")
	}
}

// node is the plugin, connected to NRI's own runtime side.
type node struct {
	*nri.Adaptation
	// socket is where the plugin looks for mpsd.
	socket string
}

type nodeOptions struct {
	runtime api.Runtime
	config  string
	mpsd    *fakeMPSD
	// existing were created before the plugin connected.
	existing []*container
}

func startNode(t *testing.T, options nodeOptions) node {
	t.Helper()
	dir, err := os.MkdirTemp("", "plugin") // A test's own folder can be too long for a socket.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	files := Options{ConfigFile: filepath.Join(dir, "config"), Socket: filepath.Join(dir, "mpsd"), NRISocket: filepath.Join(dir, "nri")}
	require.NoError(t, os.WriteFile(files.ConfigFile, []byte(options.config), 0o600))
	if options.mpsd != nil {
		options.mpsd.start(t, files.Socket)
	}
	if options.runtime.Name == "" {
		options.runtime = api.Runtime{Name: "containerd", Version: "2.4.2"}
	}
	var pods []*nri.PodSandbox
	var containers []*nri.Container
	for _, c := range options.existing {
		pods, containers = append(pods, c.pod), append(containers, c.Container)
	}
	synchronized := make(chan struct{}, 16)
	synchronize := func(ctx context.Context, plugin nri.SyncCB) error {
		_, err := plugin(ctx, pods, containers)
		synchronized <- struct{}{}
		return err
	}
	update := func(context.Context, []*nri.ContainerUpdate) ([]*nri.ContainerUpdate, error) { return nil, nil }
	runtime, err := nri.New(options.runtime.Name, options.runtime.Version, synchronize, update,
		nri.WithSocketPath(files.NRISocket), nri.WithPluginPath(t.TempDir()))
	require.NoError(t, err)
	require.NoError(t, runtime.Start())
	t.Cleanup(runtime.Stop)
	<-synchronized // For the plugins that it launches, of which there are none.

	log, _ := test.NewNullLogger()
	var plugin sync.WaitGroup
	plugin.Go(func() { _ = Run(t.Context(), files, log) })
	t.Cleanup(plugin.Wait)
	<-synchronized
	runtime.BlockPluginSync().Unblock() // Now the plugin has been added.
	return node{runtime, files.Socket}
}

func (n node) create(t *testing.T, c *container) (*nri.ContainerAdjustment, error) {
	t.Helper()
	reply, err := n.CreateContainer(t.Context(), &nri.CreateContainerRequest{Pod: c.pod, Container: c.Container})
	return reply.GetAdjust(), err
}

// container is a real process, in a pod of its own.
type container struct {
	*nri.Container
	pod    *nri.PodSandbox
	stdin  io.Writer
	output *bufio.Reader
}

func newContainer(t *testing.T, name string, annotations map[string]string) *container {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "cat")
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	pid, id := uint32(cmd.Process.Pid), fmt.Sprint(cmd.Process.Pid)
	cgroup, _ := proc.Cgroup(cmd.Process.Pid) // A container's id is part of its cgroup's name.
	return &container{
		Container: &nri.Container{Id: cgroup, PodSandboxId: id, Name: name, Pid: pid, State: nri.ContainerState_CONTAINER_RUNNING},
		pod:       &nri.PodSandbox{Id: id, Uid: id, Name: "web", Namespace: "default", Pid: pid, Annotations: annotations},
		stdin:     stdin, output: bufio.NewReader(output),
	}
}

// withGate makes it a container that has been given a grant.
func (c *container) withGate() *container {
	gate := edits.Gate{Socket: "/socket", Holder: holderOf(c.pod).Key(), Container: c.GetName(), GPUs: []string{"GPU-a"}}
	c.Hooks = &nri.Hooks{CreateRuntime: []*nri.Hook{{Args: gate.Hook("/gate").Args}}}
	return c
}

func (c *container) requireUntouched(t *testing.T) {
	t.Helper()
	fmt.Fprintln(c.stdin, "alive")
	line, _ := c.output.ReadString('\n')
	require.Equal(t, "alive\n", line, c.GetName())
}

func (c *container) requireKilled(t *testing.T, reason string) {
	t.Helper()
	log, err := io.ReadAll(c.output)
	require.NoError(t, err)
	require.Contains(t, string(log), reason)
}
