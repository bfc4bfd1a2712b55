package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/size"
)

// machine is the host, its driver and the GPU under test.
type machine struct {
	options
	report *report
	// kitDir has the kit's programs, and workDir all that a run makes.
	kitDir, workDir string
	install         driver.Install
	// found is the GPU before the kit did anything.
	found nvmlView
	// bare is a context outside MPS, which sees the whole GPU.
	bare reply
	// mpsd is nil while there is none.
	mpsd *daemon
	// fallback starts mpsd with one user at a time and a shared /dev/shm.
	fallback bool
	// heldKillPassed means that queued work outlived a kill outside MPS, without which the kit kills no busy client inside it.
	heldKillPassed bool
}

// nvmlView is what nvml-probe prints. A pointer or a list is nil where NVML didn't say.
type nvmlView struct {
	UUID    string        `json:"uuid"`
	Model   string        `json:"model"`
	Driver  node.Driver   `json:"driver"`
	Mode    *int          `json:"mode,omitempty"`
	Cores   int           `json:"cores,omitempty"`
	Busy    *int          `json:"busy,omitempty"`
	Compute []nvmlProcess `json:"compute,omitempty"`
	MPS     []nvmlProcess `json:"mps,omitempty"`
	// Working has the pids to which NVML gives some of the SMs' time.
	Working []int `json:"working,omitempty"`
}

type nvmlProcess struct {
	PID int `json:"pid"`
	// Used is negative where it is not available.
	Used size.MiB `json:"usedMiB"`
}

func (p nvmlProcess) String() string { return fmt.Sprintf("pid %d: %s", p.PID, p.Used) }

func (v nvmlView) modeName() string {
	if v.Mode == nil {
		return "unknown"
	}
	return map[int]string{0: "DEFAULT", 1: "EXCLUSIVE_THREAD", 2: "PROHIBITED", 3: "EXCLUSIVE_PROCESS"}[*v.Mode]
}

// open finds the driver and an idle GPU, or says why there is nothing to check.
func (m *machine) open(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	m.kitDir = filepath.Dir(self)
	if err := m.findDriver(); err != nil {
		return err
	}
	t := m.newTrial(ctx, trialTimeout)
	defer t.end()
	c := t.spawn(m.bareLaunch())
	opened := c.try("open")
	if t.err != nil {
		return t.err
	}
	if opened.failed() {
		return fmt.Errorf("no GPU: the driver in %s gives CUDA none (%s); check `nvidia-smi`, -gpus and -driver-root",
			m.install.LibraryDir, opened)
	}
	if m.found, err = m.askNVML(ctx, opened.UUID); err != nil {
		return err
	}
	m.report.GPU = &m.found
	if len(m.found.Compute)+len(m.found.MPS) > 0 {
		return fmt.Errorf("%s is in use (%v); end those processes, run `mpshare drain`, or name another GPU with -gpus",
			m.found.UUID, append(m.found.Compute, m.found.MPS...))
	}
	m.bare = c.must("context")
	if t.err != nil {
		return fmt.Errorf("CUDA doesn't work on %s even without MPS: %w", m.found.UUID, t.err)
	}
	var system unix.Utsname
	_ = unix.Uname(&system) // It fails only for a bad address.
	m.report.Kernel = unix.ByteSliceToString(system.Release[:])
	printLine(fmt.Sprintf("%s (%s): %d SMs, %s, compute mode %s; driver %s in %s; Linux %s", m.found.Model, m.found.UUID,
		m.bare.SMs, m.bare.Total, m.found.modeName(), m.found.Driver, m.install.LibraryDir, m.report.Kernel))
	return nil
}

// findDriver links NVIDIA's libraries into the work folder, where libcuda also finds its compiler.
func (m *machine) findDriver() (err error) {
	if m.driverRoot != "auto" {
		if m.driverRoot, err = filepath.Abs(m.driverRoot); err != nil {
			return err
		}
	}
	if m.install, err = driver.Find(m.driverRoot); err != nil {
		return fmt.Errorf("no GPU: no NVIDIA driver was found (-driver-root is %s), so nothing was checked", m.driverRoot)
	}
	// Not TMPDIR: MPS needs a short path that every user can search.
	if m.workDir, err = os.MkdirTemp("/run", "gpu-kit-"); err != nil {
		if m.workDir, err = os.MkdirTemp("/tmp", "gpu-kit-"); err != nil {
			return err
		}
	}
	syscall.Umask(0o022)
	libraries, err := m.install.OwnLibraries()
	err = errors.Join(err, os.Chmod(m.workDir, 0o755), os.Mkdir(m.path("lib"), 0o755))
	for name, library := range libraries {
		err = errors.Join(err, os.Symlink(library, m.path("lib", name)))
	}
	if m.mpsDir != "" { // With these programs beside the libraries, the work folder is a driver root.
		dir, absErr := filepath.Abs(m.mpsDir)
		err = errors.Join(err, absErr, os.Symlink(dir, m.path("bin")))
		m.install.Root = m.workDir
	}
	return err
}

func (m *machine) path(elem ...string) string {
	return filepath.Join(m.workDir, filepath.Join(elem...))
}

func (m *machine) program(name string) string { return filepath.Join(m.kitDir, name) }

// command prepares a program with none of the caller's CUDA variables. It gets its
// own process group, so that Ctrl-C reaches the kit alone and ends nothing in mid-kernel.
func (m *machine) command(ctx context.Context, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env = []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + m.workDir, "CUDA_CACHE_DISABLE=1",
		"LD_LIBRARY_PATH=" + strings.TrimSuffix(m.path("lib")+":"+os.Getenv("LD_LIBRARY_PATH"), ":"),
	}
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, time.Second
	return cmd
}

// bareLaunch is a client outside MPS: it looks for a daemon where there is none.
func (m *machine) bareLaunch() launch {
	l := launch{env: map[string]string{edits.EnvPipeDirectory: m.path("no-daemon"), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}}
	if m.found.UUID != "" {
		l.env[envDevices] = m.found.UUID
	} else if gpus := splitList(m.gpus); len(gpus) > 0 {
		l.env[envDevices] = gpus[0]
	}
	return l
}

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
}

// trimUUIDPrefix returns a UUID as CUDA has it.
func trimUUIDPrefix(uuid string) string {
	return strings.TrimPrefix(strings.TrimPrefix(uuid, "GPU-"), "MIG-")
}

func (m *machine) askNVML(ctx context.Context, uuid string) (view nvmlView, err error) {
	err = m.probeNVML(ctx, &view, trimUUIDPrefix(uuid))
	return view, err
}

func (m *machine) probeNVML(ctx context.Context, answer any, args ...string) error {
	var stderr strings.Builder
	cmd := m.command(ctx, m.program("nvml-probe"), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("ask NVML: %w: %s", err, strings.TrimSpace(stderr.String()))
	}
	return json.Unmarshal(out, answer)
}

// control prepares NVIDIA's control program for the daemon whose sockets are in dir.
func (m *machine) control(ctx context.Context, dir string, args ...string) (*exec.Cmd, error) {
	var paths []string
	for _, name := range []string{driver.ControlProgram, driver.ServerProgram} {
		path, err := m.install.Program(name)
		if err != nil {
			return nil, notRun(fmt.Sprintf("this machine has no MPS: %v, or give -driver-root or -mps-dir", err))
		}
		paths = append(paths, path)
	}
	cmd := m.command(ctx, paths[0], args...)
	cmd.Env = append(cmd.Env, edits.EnvPipeDirectory+"="+dir, "PATH="+filepath.Dir(paths[1])+":/usr/bin:/bin")
	return cmd, nil
}

// askMPS returns a daemon's reply to one command.
func (m *machine) askMPS(ctx context.Context, dir, request string) (string, error) {
	cmd, err := m.control(ctx, dir)
	if err != nil {
		return "", err
	}
	cmd.Stdin = strings.NewReader(request + "\n")
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("MPS's %s: %w: %q", request, err, out)
	}
	return strings.TrimSpace(string(out)), err
}

// close undoes the run, and checks that it has.
func (m *machine) close() {
	err := m.stopMpsd()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	var now nvmlView
	var nvmlErr error
	clean := poll(ctx, func() bool {
		asking, cancel := context.WithTimeout(context.Background(), waitTimeout) // The last answer is the one to report.
		defer cancel()
		now, nvmlErr = m.askNVML(asking, m.found.UUID)
		return nvmlErr != nil || now.modeName() == m.found.modeName() && len(now.Compute)+len(now.MPS) == 0
	})
	saw := fmt.Sprintf("compute mode %s (it was %s); processes on the GPU: %v",
		now.modeName(), m.found.modeName(), append(now.Compute, now.MPS...))
	if err == nil { // Otherwise the folder has what another mpsd needs to finish the job.
		err = m.removeFiles()
	}
	m.report.add(probe{name: "left-as-found", claim: "A drain gives the GPU back as it was."}, clean, saw, errors.Join(err, nvmlErr))
}

func (m *machine) removeFiles() error { return os.RemoveAll(m.workDir) }
