package main

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

//go:embed loads.py
var torchLoads []byte

// torch is this machine's PyTorch.
type torch struct {
	python, script, version string
	env                     map[string]string
}

// findTorch skips the trial where there is none. Its import also brings PyTorch's files into the page cache.
func (t *trial) findTorch() torch {
	home, _ := os.UserHomeDir() // Without one, there are no user's packages.
	found := torch{script: t.path("loads.py"), env: map[string]string{
		// It finds the caller's packages, and writes only to the kit's folder.
		"PYTHONPATH": os.Getenv("PYTHONPATH"), "PYTHONUSERBASE": filepath.Join(home, ".local"),
		"PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": t.workDir, "OMP_NUM_THREADS": "1",
	}}
	var err error
	var stdout, stderr strings.Builder
	if found.python, err = exec.LookPath(t.python); err == nil {
		const version = `import torch; assert torch.version.cuda, "it was built without CUDA"; print(torch.__version__)`
		cmd := t.prepare(t.ctx, found.run(t.bareLaunch(), "-c", version))
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		err = cmd.Run()
	}
	if err != nil {
		lines := strings.Split(strings.TrimSpace(fmt.Sprintf("%v\n%s", err, &stderr)), "\n")
		t.skip(fmt.Sprintf("PyTorch is not installed for %s (%s); name another Python with -python", t.python, lines[len(lines)-1]))
	}
	found.version = strings.TrimSpace(stdout.String())
	t.ok(os.WriteFile(found.script, torchLoads, 0o644))
	return found
}

func (to torch) run(l launch, args ...string) launch {
	for name, value := range to.env {
		l = l.with(name, value)
	}
	l.program = append([]string{to.python, to.python}, args...)
	return l
}

func (to torch) server(l launch, batch int) launch {
	return to.run(l, to.script, "server", strconv.Itoa(batch))
}

func (to torch) job(l launch) launch { return to.run(l, to.script, "job") }
