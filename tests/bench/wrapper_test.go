//go:build bench

package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// TestWrapper times "create" for a container that asks for nothing. It starts no container: runc is
// given --help, which is the least that it can cost, and true leaves only the wrappers' own start.
func TestWrapper(t *testing.T) {
	bundle := t.TempDir()
	// About as long as a spec of Docker's, which is mostly its seccomp profile.
	spec := `{"process": {"args": ["sh", "-c", "a \u0026\u0026 b"]}, "linux": {"seccomp": {"syscalls": [{"names": [` +
		strings.Repeat(`"syscall", `, 1000) + `"last"]}]}}}`
	require.NoError(t, os.WriteFile(filepath.Join(bundle, "config.json"), []byte(spec), 0o644))

	for _, runtime := range []string{harness.Path(".tools/bin/runc"), "/bin/true"} {
		ours := filepath.Join(t.TempDir(), "mpshare-runtime-"+filepath.Base(runtime))
		require.NoError(t, os.Symlink(harness.Path("bin/mpshare-hook"), ours))
		creating := func(command ...string) operation {
			return func() time.Duration {
				cmd := exec.Command(command[0], append(command[1:], "create", "--help", "--bundle", bundle, "id")...)
				cmd.Env = []string{"PATH=" + filepath.Dir(runtime)}
				return timed(func() { require.NoError(t, cmd.Run()) })
			}
		}
		wrapper := compare(10, 150, creating(ours), creating(harness.Path("bin/passthrough"), runtime))
		figure("The wrapper, over "+filepath.Base(runtime), "%v", wrapper)
	}
}
