//go:build node

package engines

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

func TestSetupRegistersTheEnginesAndDoctorSeesIt(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{Engines: true}, func(t *testing.T, n *harness.Node) {
		// The node's engines know mpshare already. Nomad keeps the settings that stop it from probing.
		cut(t, "/etc/containers/containers.conf", `(?m)^(mpshare|hooks_dir) = .*$`)
		cut(t, "/etc/docker/daemon.json", `"runtimes": .*`)
		cut(t, "/etc/nomad.d/nomad.hcl", `(?m)^plugin_dir.*$|(?s:^plugin "docker".*)`)
		daemonJSON := n.Must("cat", "/etc/docker/daemon.json")
		n.Restart(harness.Dockerd)
		awaitDocker(n)
		const missing = "engine-not-registered"
		unregistered := map[string]string{"podman": missing, "docker": missing, "nomad": missing}
		assert.Equal(t, unregistered, engineFindings(t, n))

		n.Must("mpshare", "setup", "podman", "docker", "nomad")
		assert.Equal(t, map[string]string{"docker": missing}, engineFindings(t, n), "until dockerd has reloaded")
		kill(t, n.PID(harness.Dockerd), syscall.SIGHUP)
		n.Restart(harness.Nomad)
		n.Until("doctor finds nothing", func() bool { return len(engineFindings(t, n)) == 0 })

		// This podman is told where its config is, and then looks for no drop-in by itself.
		require.NoError(t, os.Setenv("CONTAINERS_CONF_OVERRIDE", "/etc/containers/containers.conf.d/mpshare.conf"))
		n.Until("Nomad answers", func() bool { return n.Exec("nomad", "node", "status", "-self").Code == 0 })
		awaitOffered(n, 14)
		for _, e := range []engine{podman, cli{"podman", "runc"}, docker, nomad{}} {
			app := run(t, n, e, asking("MPSHARE_MEMORY=1Gi"))
			assert.Equal(t, "1024", environOf(app.pid())["MPSHARE_GRANTED_MEMORY"], e)
			e.remove(n, app.name)
		}
		dir := t.TempDir()
		steps := "FROM " + harness.WorkloadImage + "\nENV MPSHARE_MEMORY=1Gi\nRUN echo built$MPSHARE_GRANTED_MEMORY.\n"
		require.NoError(t, os.WriteFile(dir+"/Containerfile", []byte(steps), 0o644))
		build := []string{"build", "--no-cache", "--network", "none", "--ulimit", "nofile=1024", "--ulimit", "nproc=1024", dir}
		assert.Contains(t, n.Must("podman", build...), "built.\n")
		require.NoError(t, os.Unsetenv("CONTAINERS_CONF_OVERRIDE"))

		n.Subtest("the hook's file in a usual folder", func(t *testing.T, n *harness.Node) {
			installPrecreate(t)
			assert.Contains(t, n.Exec("podman", build...).Stderr, `unknown stage "precreate"`)
			assert.Equal(t, map[string]string{"podman": "podman-hook-misplaced"}, engineFindings(t, n))
		})

		require.NoError(t, os.Chmod("/var/lib/nomad/plugins/mpshare-nomad", 0o644))
		assert.Equal(t, map[string]string{"nomad": "engine-program-missing"}, engineFindings(t, n))

		n.Must("mpshare", "setup", "--undo", "podman", "docker", "nomad")
		assert.Equal(t, daemonJSON, n.Must("cat", "/etc/docker/daemon.json"))
		n.Restart(harness.Dockerd)
		awaitDocker(n)
		assert.Equal(t, unregistered, engineFindings(t, n))
	})
}

func cut(t *testing.T, path, pattern string) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Regexp(t, pattern, string(text))
	require.NoError(t, os.WriteFile(path, regexp.MustCompile(pattern).ReplaceAll(text, nil), 0o644))
}

// engineFindings returns the code that doctor has for each engine with a problem.
func engineFindings(t *testing.T, n *harness.Node) map[string]string {
	var report harness.DoctorReport
	result := n.Exec("mpshare", "doctor", "-o", "json")
	require.NoError(t, json.Unmarshal([]byte(result.Stdout), &report), result)
	codes := map[string]string{}
	for _, check := range report.Checks {
		for _, finding := range check.Findings {
			if slices.Contains([]string{"podman", "docker", "nomad"}, check.Name) {
				codes[check.Name] = finding.Code
			}
		}
	}
	return codes
}
