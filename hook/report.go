package hook

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/text"
)

// errorLine is an error as the user sees it.
func errorLine(err error) string { return text.Clean(refusal.From(err).Error()) }

// reportError reports a hook's failure. crun and podman throw a hook's output away,
// so there it goes where the caller's own errors do.
func reportError(err error) {
	line := errorLine(err)
	fmt.Fprintln(os.Stderr, line)
	if link, _ := os.Readlink("/proc/self/fd/2"); link != os.DevNull {
		return
	}
	caller := fmt.Sprintf("/proc/%d/", os.Getppid())
	appendLine(caller+"fd/2", []byte(line))
	// podman shows the runtime's log in place of its output, unless the log has more than one entry.
	if args, err := os.ReadFile(caller + "cmdline"); err == nil {
		if c := parseCall(strings.Split(string(args), "\x00")[1:]); c.verb == "create" {
			logError(c, line)
		}
	}
}

// logError adds an entry to the runtime's log, which is where containerd and Docker look for the cause.
func logError(c runtimeCall, line string) {
	if c.log == "" {
		return
	}
	entry := []byte(line)
	if c.logFormat == "json" {
		entry, _ = json.Marshal(map[string]string{"level": "error", "msg": line, "time": time.Now().Format(time.RFC3339)})
	}
	appendLine(c.log, entry)
}

func appendLine(path string, line []byte) {
	if file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND|syscall.O_NOCTTY|syscall.O_NONBLOCK, 0o600); err == nil {
		_, _ = file.Write(append(line, '\n'))
		_ = file.Close()
	}
}
