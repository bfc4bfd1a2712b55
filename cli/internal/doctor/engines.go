package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"

	"mpshare.dev/mpshare/cli/internal/setup"
	"mpshare.dev/mpshare/internal/problem"
)

const dockerSocket = "/run/docker.sock"

func checkPodman(*facts) outcome { return checkEngine("podman", setup.Host{}.Podman) }
func checkNomad(*facts) outcome  { return checkEngine("nomad", setup.Host{}.Nomad) }

func checkDocker(f *facts) outcome {
	if !f.runs("dockerd") {
		return skipped("dockerd is not running")
	}
	return checkEngine("docker", askDocker)
}

// checkEngine takes the name that setup has for the engine.
func checkEngine(name string, read func() (setup.Registration, error)) outcome {
	r, err := read()
	switch {
	case !r.Installed:
		return skipped("this host has no " + name)
	case err != nil:
		return found(problem.EngineUnreadable.New("%v", err))
	}
	var findings []*problem.Problem
	add := func(finding *problem.Problem) {
		findings = append(findings, finding.WithRemedy("run `mpshare setup --restart %s`, and do what it says is left", name))
	}
	for _, missing := range r.Missing {
		add(problem.EngineNotRegistered.New("%s lacks %s, which it needs to give shares", name, missing))
	}
	for _, program := range r.Programs {
		if _, err := exec.LookPath(program); err != nil {
			add(problem.EngineProgramMissing.New("%s is set to run %s, which is missing or can't be run", name, program))
		}
	}
	for _, file := range r.Misplaced {
		findings = append(findings, problem.PodmanHookMisplaced.New("%s makes root's `podman build` fail: it has no precreate stage", file))
	}
	return verdict(findings, "runs "+strings.Join(r.Programs, " and "))
}

// askDocker asks the daemon, which may not have read its file since that changed.
func askDocker() (setup.Registration, error) {
	r := setup.Registration{Installed: true}
	client := http.Client{Timeout: callTimeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", dockerSocket)
		},
	}}
	resp, err := client.Get("http://docker/info")
	if err != nil {
		return r, fmt.Errorf("dockerd does not answer on %s: %w", dockerSocket, err)
	}
	defer func() { _ = resp.Body.Close() }()
	var info struct {
		Runtimes map[string]struct{ Path string }
	}
	if err := json.NewDecoder(resp.Body).Decode(&info); err != nil || info.Runtimes == nil {
		return r, fmt.Errorf("dockerd lists no runtimes on %s (%s)", dockerSocket, resp.Status)
	}
	if runtime, ok := info.Runtimes["mpshare"]; ok {
		r.Programs = []string{runtime.Path}
	} else {
		r.Missing = []string{"the runtime mpshare"}
	}
	return r, nil
}
