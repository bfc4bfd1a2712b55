package setup

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// engineHost has the engines, mpshare's programs, and these files.
func engineHost(t *testing.T, files map[string]string) Host {
	h := Host{Root: t.TempDir(), BinDir: "/usr/local/bin"}
	all := map[string]string{"/usr/bin/podman": "", "/usr/sbin/dockerd": "", "/usr/bin/nomad": ""}
	for _, program := range []string{runtimeProgram, "mpshare-hook", nomadPlugin} {
		all[filepath.Join(h.BinDir, program)] = ""
	}
	maps.Copy(all, files)
	for path, text := range all {
		require.NoError(t, h.store(path, content{text, true}))
	}
	return h
}

func engineFiles(t *testing.T, h Host) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(h.Root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			data, _ := os.ReadFile(path)
			files[strings.TrimPrefix(path, h.Root)] = string(data)
		}
		return err
	}))
	return files
}

// setUpEngine returns the files and the output after setup. When the test ends, it checks that setup is idempotent and can be undone.
func setUpEngine(t *testing.T, h Host, engine string) (map[string]string, string) {
	apply := func(plan func(Host, []string) (*Plan, error)) string {
		p, err := plan(h, []string{engine})
		require.NoError(t, err)
		var out strings.Builder
		require.NoError(t, p.Apply(t.Context(), &out, false))
		return out.String()
	}
	before := engineFiles(t, h)
	out := apply(Install)
	t.Cleanup(func() {
		assert.Contains(t, apply(Install), "Nothing to change.")
		apply(Undo)
		assert.Equal(t, before, engineFiles(t, h))
	})
	return engineFiles(t, h), out
}

func shippedConfig(t *testing.T, name string) string {
	data, err := os.ReadFile(filepath.Join("../../../configs", name))
	require.NoError(t, err)
	return string(data)
}

func TestDockerGetsTheRuntimeAndKeepsTheRest(t *testing.T) {
	const ours = `"mpshare": {"path": "/usr/local/bin/mpshare-runtime"}`
	for _, tc := range []struct{ name, before, after string }{
		{"a blank file", "\n", "{\n  \"runtimes\": {%s}\n}\n"},
		{"an empty object", "{ }", "{\n  \"runtimes\": {%s}\n}"},
		{"other settings, tabs and CRLF", "{\r\n\t\"mtu\": 1450\r\n}", "{\r\n\t\"runtimes\": {%s},\r\n\t\"mtu\": 1450\r\n}"},
		{"another runtime", `{"a": [{}], "runtimes": {"nvidia": {"path": "n"}}}`, `{"a": [{}], "runtimes": {%s,"nvidia": {"path": "n"}}}`},
		{"no runtimes", `{"runtimes": null}`, "{\"runtimes\": {\n    %s\n  }}"},
		{"ours at a path that has gone", `{"runtimes": {"mpshare": {"path": "/old"}}}`, `{"runtimes": {%s}}`},
	} {
		t.Run(tc.name, func(t *testing.T) {
			files, out := setUpEngine(t, engineHost(t, map[string]string{dockerConfig: tc.before}), "docker")
			assert.Equal(t, fmt.Sprintf(tc.after, ours), files[dockerConfig])
			assert.Contains(t, out, "systemctl reload docker")
		})
	}
	t.Run("no file", func(t *testing.T) {
		files, _ := setUpEngine(t, engineHost(t, nil), "docker")
		assert.JSONEq(t, shippedConfig(t, "docker/daemon.json"), files[dockerConfig])
	})
	t.Run("the operator's own choice stays", func(t *testing.T) {
		const own = `{"runtimes": {"mpshare": {"path": "/opt/mpshare-runtime-crun"}}}`
		files, _ := setUpEngine(t, engineHost(t, map[string]string{dockerConfig: own, "/opt/mpshare-runtime-crun": ""}), "docker")
		assert.Equal(t, own, files[dockerConfig])
	})
	t.Run("a broken file is named", func(t *testing.T) {
		_, err := Install(engineHost(t, map[string]string{dockerConfig: `{"mtu": 1450,}`}), []string{"docker"})
		require.ErrorContains(t, err, dockerConfig)
	})
}

func TestPodmanGetsTheRuntimeAndTheHook(t *testing.T) {
	t.Run("as in the shipped files", func(t *testing.T) {
		h := engineHost(t, nil)
		r, err := h.Podman()
		require.NoError(t, err)
		assert.NotEmpty(t, r.Missing)

		files, _ := setUpEngine(t, h, "podman")
		assert.Equal(t, shippedConfig(t, "hooks.d/mpshare.json"), files[ownHooks+"/"+hookFile])
		want, err := parseTOML(shippedConfig(t, "podman/mpshare.conf"))
		require.NoError(t, err)
		got, err := parseTOML(files[podmanDropIn])
		require.NoError(t, err)
		assert.Equal(t, want, got)

		r, err = h.Podman()
		require.NoError(t, err)
		programs := []string{"/usr/local/bin/mpshare-runtime", "/usr/local/bin/mpshare-hook"}
		assert.Equal(t, Registration{Installed: true, Programs: programs}, r)
	})
	t.Run("in the operator's folder", func(t *testing.T) {
		const own = "[engine]\nhooks_dir = ['/opt/hooks', {append = false}]"
		files, _ := setUpEngine(t, engineHost(t, map[string]string{podmanDropIns + "/a.conf": own}), "podman")
		assert.Contains(t, files, "/opt/hooks/"+hookFile)
		assert.NotContains(t, files[podmanDropIn], "hooks_dir")
	})
	t.Run("not in a folder that builds read", func(t *testing.T) {
		const usual = "[engine]\nhooks_dir = ['" + localHooks + "/']"
		files, _ := setUpEngine(t, engineHost(t, map[string]string{"/etc/containers/containers.conf": usual}), "podman")
		assert.Contains(t, files, ownHooks+"/"+hookFile)
		assert.Contains(t, files[podmanDropIn], `hooks_dir = ["`+localHooks+`/", "`+ownHooks+`"]`)

		_, out := setUpEngine(t, engineHost(t, map[string]string{podmanDropIns + "/z.conf": usual}), "podman")
		assert.Contains(t, out, `Add "`+ownHooks+`" to hooks_dir in `+podmanDropIns+"/z.conf")
	})
	t.Run("no hook that rootless users can't run", func(t *testing.T) {
		h := engineHost(t, nil)
		require.NoError(t, os.Chmod(h.path("/usr/local"), 0o750))
		_, out := setUpEngine(t, h, "podman")
		assert.Contains(t, out, "only with --runtime mpshare")
		assert.NotContains(t, out, hookFile)
	})
	t.Run("hooks that are off stay off", func(t *testing.T) {
		_, out := setUpEngine(t, engineHost(t, map[string]string{"/etc/containers/containers.conf": "[engine]\nhooks_dir = []"}), "podman")
		assert.Contains(t, out, "only with --runtime mpshare")
		assert.NotContains(t, out, hookFile)
	})
}

func TestNomadGetsThePluginAndTheRuntime(t *testing.T) {
	for _, tc := range []struct {
		name, file, text, launcher string
		allowed                    bool
	}{
		{"the default folder", "nomad.hcl",
			"data_dir = \"/opt/nomad\"\n# plugin_dir = \"/no\"\n// plugin \"docker\" {}", "/opt/nomad/plugins", true},
		{"JSON", "nomad.json", `{"data_dir": "/opt/nomad", "plugin_dir": "/opt/own"}`, "/opt/own", true},
		{"the operator's Docker block is not replaced", "nomad.hcl",
			"data_dir=\"/d\"\nplugin \"docker\" {\n config { allow_privileged = true }\n}", "/d/plugins", false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h := engineHost(t, map[string]string{filepath.Join(nomadDir, tc.file): tc.text})
			files, out := setUpEngine(t, h, "nomad")
			launcher := filepath.Join(tc.launcher, nomadPlugin)
			assert.Equal(t, "#!/bin/sh\nexec '/usr/local/bin/mpshare-nomad' \"$@\"\n", files[launcher])
			assert.Equal(t, tc.allowed, !strings.Contains(out, `Add "mpshare" to allow_runtimes`), out)

			r, err := h.Nomad()
			require.NoError(t, err)
			assert.Equal(t, []string{launcher}, r.Programs)
			assert.Equal(t, tc.allowed, len(r.Missing) == 0, r.Missing)
		})
	}
	t.Run("the Docker driver's old options stay in force", func(t *testing.T) {
		const old = "data_dir = \"/d\"\nclient {\n options = {\n  \"docker.volumes.enabled\" = \"true\"\n }\n}"
		files, out := setUpEngine(t, engineHost(t, map[string]string{nomadDir + "/nomad.hcl": old}), "nomad")
		assert.NotContains(t, files[nomadDropIn], "docker")
		assert.Contains(t, out, `Move the "docker.*" options of /etc/nomad.d/nomad.hcl`)
	})
	t.Run("the CLI alone is no agent", func(t *testing.T) {
		_, err := Install(engineHost(t, nil), []string{"nomad"})
		require.ErrorContains(t, err, "data_dir")
	})
}
