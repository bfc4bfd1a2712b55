package doctor

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/text/printable"
	"mpshare.dev/mpshare/internal/version"
)

const (
	// maxTail is how much of a log's end a bundle has.
	maxTail           = 256 << 10
	journalctlTimeout = 20 * time.Second
)

// WriteBundle writes a .tar.gz for a bug report. What goes in is listed here, and nothing is
// taken wholesale: no config of another program, no environment, no command line, no container's spec.
func (r Report) WriteBundle(ctx context.Context, out io.Writer) error {
	f := r.facts
	files := map[string]string{"doctor.json": asJSON(r), "system.txt": system()}
	if f.status != nil {
		files["status.json"] = asJSON(f.status)
	}
	if f.containerd != nil {
		files["containerd.json"] = asJSON(f.containerd)
	}
	for pool, log := range f.poolLogs {
		files["mps-"+filepath.Base(pool)+".log"] = log
	}
	for _, program := range []string{mpsdProgram, pluginProgram} {
		if log := f.logOf(ctx, program); log != "" {
			files[program+".log"] = log
		}
	}

	zipped := gzip.NewWriter(out)
	archive := tar.NewWriter(zipped)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		header := &tar.Header{Name: "mpshare-doctor/" + name, Mode: 0o644, Size: int64(len(files[name])), ModTime: time.Now()}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, files[name]); err != nil {
			return err
		}
	}
	return cmp.Or(archive.Close(), zipped.Close())
}

func asJSON[T any](value T) string {
	data, err := printable.JSON(value)
	if err != nil {
		return err.Error()
	}
	return string(data)
}

func system() string {
	var s strings.Builder
	fmt.Fprintf(&s, "mpshare %s\n", version.Version)
	for _, path := range []string{"/proc/version", "/etc/os-release", "/proc/driver/nvidia/version", "/proc/self/cgroup"} {
		if data, err := os.ReadFile(path); err == nil {
			fmt.Fprintf(&s, "\n%s:\n%s", path, data)
		}
	}
	s.WriteString("\nCDI specs:\n")
	for _, dir := range []string{"/etc/cdi", runCDIDir} {
		names, _ := filepath.Glob(dir + "/*") // The pattern is well formed.
		for _, name := range names {
			s.WriteString(text.Clean(name) + "\n")
		}
	}
	return s.String()
}

// logOf returns the end of one of mpshare's logs, from the file that it writes to or from the journal.
func (f *facts) logOf(ctx context.Context, program string) string {
	for _, p := range f.named(program) {
		if log := tail(fmt.Sprintf("/proc/%d/fd/2", p.PID)); log != "" {
			return log
		}
	}
	ctx, cancel := context.WithTimeout(ctx, journalctlTimeout)
	defer cancel()
	journal, _ := exec.CommandContext(ctx, "journalctl", "--quiet", "--lines=2000", "--output=cat", "--unit="+program).Output()
	return cleanLines(string(journal))
}

// tail returns the end of a plain file, or nothing.
func tail(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	data, _ := io.ReadAll(io.NewSectionReader(file, max(info.Size()-maxTail, 0), maxTail))
	return cleanLines(string(data))
}

// cleanLines makes a log safe to print: tenants can write to MPS's.
func cleanLines(log string) string {
	var clean strings.Builder
	for line := range strings.Lines(log) {
		clean.WriteString(text.Clean(strings.TrimSuffix(line, "\n")) + "\n")
	}
	return clean.String()
}
