package hook

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseCall(t *testing.T) {
	for line, want := range map[string]runtimeCall{
		"--root /r --log /l --log-format json --systemd-cgroup create --bundle /b --pid-file /p id": {
			verb: "create", id: "id", root: "/r", log: "/l", logFormat: "json", bundle: "/b",
		},
		"--root=/r run id -b=/b --preserve-fds 2":   {verb: "run", id: "id", root: "/r", bundle: "/b"},
		"--root start --new-flag value create exec": {verb: "create", id: "exec", root: "start"},
		"exec --pid-file /p -p /f --detach id":      {verb: "exec", id: "id", process: "/f"},
		"exec id sh -p /its/own":                    {verb: "exec", id: "id"},
		"delete -f id":                              {verb: "delete", id: "id", force: true},
		"--version --log":                           {},
	} {
		assert.Equal(t, want, parseCall(strings.Fields(line)), line)
	}
}

func TestFindRuntime(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	search := ":.:" + first + ":" + second
	install := func(dir, name string, mode os.FileMode) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, mode))
		return filepath.Join(dir, name)
	}
	find := func(name string) string {
		program, err := findRuntime(name, search)
		require.NoError(t, err)
		return program
	}
	install(first, "runc", 0o644)
	_, err := findRuntime("", search)
	require.ErrorContains(t, err, "no runc or crun")

	crun := install(first, "crun", 0o755)
	assert.Equal(t, crun, find(""))
	runc := install(second, "runc", 0o755)
	assert.Equal(t, runc, find(""))
	assert.Equal(t, crun, find("crun"))
}
