//go:build node

package soak

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	stateDir   = "/run/mpshare"
	backupDir  = "/run/mpshare-backup"
	configFile = "/etc/mpshare/config.yaml"

	// A pod's annotations can't be changed through the CRI, so a rollback turns the first key into the second
	// in containerd's database. They are of one length, which leaves that file well-formed.
	placeholderKey = "example.com/from-a-later-release"
	laterKey       = "mpshare.dev/from-a-later-release"
)

// fault is a failure that the soak injects.
type fault struct {
	name string
	// parts are what it breaks. Faults overlap, but never two of one part.
	parts   []string
	effects []effect
	// do returns once the part works again. A fault that is over at once ignores the duration.
	do func(s *soak, duration time.Duration)
}

var (
	// nonFatalFaults leave mpsd and the plugin alive.
	nonFatalFaults = []fault{
		freeze(harness.MPSD, mpsdDown), freeze(harness.Plugin, pluginDown), kill(harness.Containerd, pluginDown),
		killMPS("MPS daemon killed", func(pool api.PoolStatus) int { return pool.DaemonPID }),
		killMPS("MPS server killed", func(pool api.PoolStatus) int { return pool.ServerPID }),
		{"MPS daemon frozen", []string{"mps"}, []effect{mpsFrozen}, (*soak).freezeMPS},
		breakNVML("nvml-hangs", podWitnessGPU), breakNVML("process-list-fails", processWitnessGPU), breakNVML("nvml-hangs", 0),
		fullState,
		{"socket removed", []string{"state"}, []effect{stateBroken}, (*soak).removeSocket},
	}
	allFaults = slices.Concat(nonFatalFaults, []fault{
		kill(harness.MPSD, mpsdDown), kill(harness.Plugin, pluginDown), kill(harness.Plugin, pluginDown),
		{"ledger lost", []string{"mpsd", "state"}, []effect{mpsdDown}, (*soak).loseLedger},
		editConfig("config changed", "placement: spread\nskipContainers: [fluent-bit]\n"),
		editConfig("config changed", "enforcement: strict\n"),
		editConfig("config broken", "placment: spread\n"),
		{"rolled back", []string{"mpsd", "mpshare-nri", "containerd", "state"}, []effect{mpsdDown, pluginDown}, (*soak).rollBack},
	})
	// lastingFaults go on for longer than a node may take to stop saying that it is ready.
	lastingFaults = []fault{
		{"state folder removed", []string{"state", "mps"}, []effect{stateBroken, mpsRemoved}, (*soak).removeState},
		fullState,
		breakNVML("nvml-hangs", probeGPU), breakNVML("nvml-hangs", processWitnessGPU), breakNVML("process-list-fails", podWitnessGPU),
	}

	fullState = fault{"state folder full", []string{"state"}, []effect{stateBroken}, (*soak).fillState}
)

func kill(daemon harness.Daemon, e effect) fault {
	return fault{string(daemon) + " killed", []string{string(daemon)}, []effect{e}, func(s *soak, _ time.Duration) {
		s.n.Kill(daemon)
		s.awaitDaemon(daemon)
	}}
}

func freeze(daemon harness.Daemon, e effect) fault {
	return fault{string(daemon) + " frozen", []string{string(daemon)}, []effect{e}, func(s *soak, duration time.Duration) {
		s.n.Freeze(daemon)
		time.Sleep(duration)
		s.n.Thaw(daemon)
		s.awaitDaemon(daemon)
	}}
}

func (s *soak) awaitDaemon(daemon harness.Daemon) {
	if daemon == harness.Containerd {
		s.retry("containerd doesn't answer", func(ctx context.Context) bool {
			_, err := s.n.CRI.Version(ctx, &cri.VersionRequest{})
			return err == nil
		})
	}
	s.awaitStatus(string(daemon)+" doesn't come back", func(status api.Status) bool {
		return daemon == harness.MPSD || status.Plugin.Connected
	})
}

func (s *soak) awaitStatus(failure string, done func(api.Status) bool) (status api.Status) {
	s.retry(failure, func(ctx context.Context) bool {
		var err error
		status, err = s.n.API.Status(ctx)
		return err == nil && done(status)
	})
	return status
}

// awaitMPS waits until MPS is ready, with processes other than the one that was killed.
func (s *soak) awaitMPS(killed int) (pool api.PoolStatus) {
	s.awaitStatus("MPS doesn't come back", func(status api.Status) bool {
		if len(status.Pools) == 0 {
			return false
		}
		pool = status.Pools[0]
		return pool.Ready && pool.ServerPID != 0 && pool.DaemonPID != killed && pool.ServerPID != killed
	})
	require.NotContains(s.t, []int{pool.DaemonPID, pool.ServerPID}, 0, "a signal to pid 0 would reach this test")
	return pool
}

func killMPS(name string, victim func(api.PoolStatus) int) fault {
	return fault{name, []string{"mps"}, []effect{mpsKilled}, func(s *soak, _ time.Duration) {
		pid := victim(s.awaitMPS(0))
		_ = syscall.Kill(pid, syscall.SIGKILL) // mpsd may have replaced it.
		s.awaitMPS(pid)
	}}
}

func (s *soak) freezeMPS(duration time.Duration) {
	pid := s.awaitMPS(0).DaemonPID
	_ = syscall.Kill(pid, syscall.SIGSTOP) // mpsd may replace it at any time.
	time.Sleep(duration)
	_ = syscall.Kill(pid, syscall.SIGCONT)
}

func breakNVML(name string, gpu int) fault {
	return fault{name, []string{name}, []effect{nvmlBroken(gpu)}, func(s *soak, duration time.Duration) {
		s.n.Fault(name, "--gpu", strconv.Itoa(gpu))
		time.Sleep(duration)
		s.n.Must("gpusim", "clear", name)
	}}
}

// mountStateDir gives the state folder a small file system of its own, so that filling it leaves containerd alone.
func mountStateDir(n *harness.Node) {
	pool := n.AwaitReady().Pools[0]
	n.Crash(harness.Plugin)
	n.Crash(harness.MPSD)
	n.Must("sh", "-c", `kill -KILL "$@"`, "sh", strconv.Itoa(pool.DaemonPID), strconv.Itoa(pool.ServerPID))
	n.Must("mount", "-t", "tmpfs", "-o", "size=8m,mode=711", "tmpfs", stateDir)
	n.Start(harness.MPSD)
	n.Start(harness.Plugin)
	n.AwaitReady()
}

func (s *soak) fillState(duration time.Duration) {
	filler, err := os.Create(filepath.Join(stateDir, "filler"))
	require.NoError(s.t, err)
	megabyte := make([]byte, 1<<20)
	for end := uptime() + duration; uptime() < end; { // Each share that ends leaves room.
		if _, err := filler.Write(megabyte); err != nil {
			assert.ErrorIs(s.t, err, syscall.ENOSPC)
			time.Sleep(10 * time.Millisecond)
		}
	}
	require.NoError(s.t, filler.Close())
	require.NoError(s.t, os.Remove(filler.Name()))
}

func (s *soak) removeSocket(time.Duration) {
	s.n.Must("rm", "-f", api.DefaultSocket, filepath.Join(stateDir, "node.json"))
	s.awaitDaemon(harness.MPSD)
}

// removeState also removes MPS's sockets. Running clients go on, but the folder that their containers have
// mounted has gone for good, and mpsd replaces MPS only once they have ended. So the witnesses make way, as in a drain.
func (s *soak) removeState(duration time.Duration) {
	daemon := s.awaitMPS(0).DaemonPID
	s.n.Exec("rm", "-rf", stateDir) // It fails on the mount points, once it has emptied them.
	time.Sleep(duration)
	s.stopWitnesses()
	s.awaitMPS(daemon)
	s.startWitnesses()
}

// loseLedger also removes the pods' backups, so that the plugin must rebuild their records. A process has only its backup.
func (s *soak) loseLedger(time.Duration) {
	s.n.Crash(harness.MPSD)
	backups := strings.Fields(s.n.Exec("grep", "-rlF", `"kind":"pod"`, backupDir).Stdout)
	require.NotEmpty(s.t, backups, "the witnesses' pods have no backups")
	s.n.Must("rm", append([]string{"-rf", filepath.Join(stateDir, "ledger")}, backups...)...)
	s.n.Start(harness.MPSD)
	s.awaitStatus("mpsd doesn't rebuild its ledger", func(status api.Status) bool { return !status.Starting })
}

// editConfig restarts both daemons on a config. The file is then emptied, so the next mpsd has the defaults again.
func editConfig(name, config string) fault {
	return fault{name, []string{"mpsd", "mpshare-nri", "state"}, []effect{mpsdDown, pluginDown}, func(s *soak, _ time.Duration) {
		require.NoError(s.t, os.MkdirAll(filepath.Dir(configFile), 0o755))
		require.NoError(s.t, os.WriteFile(configFile, []byte(config), 0o644))
		s.n.Restart(harness.MPSD)
		s.n.Restart(harness.Plugin)
		s.awaitDaemon(harness.MPSD)
		require.NoError(s.t, os.WriteFile(configFile, nil, 0o644))
	}}
}

// rollBack leaves the node as a later release would: a running pod has a key that this one doesn't know, and every record a field.
func (s *soak) rollBack(time.Duration) {
	daemons := []harness.Daemon{harness.Containerd, harness.Plugin, harness.MPSD}
	for _, daemon := range daemons {
		s.n.Crash(daemon)
	}
	s.rewrite("/var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db", func(database []byte) []byte {
		require.True(s.t, bytes.Contains(database, []byte("/from-a-later-release")), "containerd no longer stores annotations as text")
		return bytes.ReplaceAll(database, []byte(placeholderKey), []byte(laterKey))
	})
	records, _ := filepath.Glob(filepath.Join(stateDir, "ledger", "[^.]*.json"))
	for _, path := range records {
		s.rewrite(path, s.asLaterRecord)
	}
	for _, daemon := range daemons {
		s.n.Start(daemon)
	}
	s.awaitDaemon(harness.MPSD)
	s.awaitDaemon(harness.Containerd)
}

func (s *soak) asLaterRecord(data []byte) []byte {
	var file struct {
		Version int                        `json:"version"`
		Boot    string                     `json:"boot"`
		Record  map[string]json.RawMessage `json:"record"`
	}
	require.NoError(s.t, json.Unmarshal(data, &file))
	file.Record["fromALaterRelease"] = json.RawMessage("true")
	if string(file.Record["name"]) == strconv.Quote(steadyPod) {
		var annotations map[string]string
		require.NoError(s.t, json.Unmarshal(file.Record["annotations"], &annotations))
		annotations[laterKey] = "true"
		file.Record["annotations"], _ = json.Marshal(annotations) // Strings always encode.
	}
	data, err := json.Marshal(file)
	require.NoError(s.t, err)
	return data
}

func (s *soak) rewrite(path string, edit func([]byte) []byte) {
	data, err := os.ReadFile(path)
	require.NoError(s.t, err)
	require.NoError(s.t, os.WriteFile(path, edit(data), 0o600))
}
