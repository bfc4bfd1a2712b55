package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/edits"
)

// mpsFacts are how the simulator's MPS behaves, after a real H200, NVIDIA's documents and users' reports.
var mpsFacts = facts(
	probe{name: "server-active", claim: "A started server is ACTIVE, and logged as Ready.", run: serverActive},
	probe{name: "multi-user", claim: "Drivers from 555 on take a multi-user flag.", run: multiUser},
	probe{name: "rounds-down", claim: "The percentage of SMs rounds down to an even number.", run: roundsDown},
	probe{name: "named-shm", claim: "MPS keeps files in /dev/shm before driver 580, and none from then on.", run: namedShm},
	probe{name: "pipe-untouched", claim: "A client adds nothing to the pipe directory.", run: pipeUntouched},
	probe{name: "exclusive-mode", claim: "CUDA outside MPS is refused on an exclusive GPU that has a server.", run: exclusiveMode},
	probe{name: "client-list", claim: "get_client_list prints pids, and ps a row for each under a header.", run: clientList},
	probe{name: "terminate-client", claim: "terminate_client prints 0, and an idle client lives on with error 810.", run: terminateIdle},
	probe{name: "defaults-wait", claim: "A new default doesn't reach a running server's clients.", run: defaultsWait},
)

func serverActive(t *trial) (bool, string) {
	state := t.mps("get_server_status", t.server())
	log, err := os.ReadFile(t.mpsd.pool.Log)
	t.ok(err)
	logged := strings.Contains(string(log), "NEW SERVER "+t.server()+": Ready")
	return logged && (state == "ACTIVE" || t.found.Driver.Branch() < 550), fmt.Sprintf("status %q; logged %t", state, logged)
}

func multiUser(t *trial) (bool, string) {
	if !t.found.Driver.HasMultiUser() || t.fallback {
		t.skip("mpsd did not ask for it")
	}
	line, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", t.mpsd.pool.DaemonPID))
	t.ok(err)
	return t.mpsd.pool.MultiUser, strings.TrimSpace(strings.ReplaceAll(string(line), "\x00", " "))
}

func roundsDown(t *trial) (bool, string) {
	held, saw := true, fmt.Sprintf("of %d SMs:", t.bare.SMs)
	for _, percent := range []int{21, 25, 33, 99} {
		sms := t.connect(t.book(t.shareSize()).with(envCeiling, strconv.Itoa(percent))).context.SMs
		held = held && sms == t.bare.SMs*percent/100/smPair*smPair
		saw += fmt.Sprintf(" %d at %d%%", sms, percent)
	}
	return held, saw
}

func namedShm(t *trial) (bool, string) {
	s, dir := t.book(t.shareSize()), edits.ShmPath
	t.connect(s.launch)
	if t.err == nil && t.mpsd.pool.SharedShm {
		dir = s.args[1]
	}
	files, err := filepath.Glob(filepath.Join(dir, "cuda.shm.*"))
	t.ok(err)
	return len(files) > 0 == t.found.Driver.NeedsSharedShm(), fmt.Sprintf("%d files named cuda.shm.*", len(files))
}

func pipeUntouched(t *trial) (bool, string) {
	s := t.book(t.shareSize())
	list := func() (names []string) {
		entries, err := os.ReadDir(s.env[edits.EnvPipeDirectory])
		t.ok(err)
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		return names
	}
	before := list()
	t.connect(s.launch).alsoInfers()
	after := list()
	return slices.Equal(before, after), fmt.Sprintf("%v, then %v", before, after)
}

func exclusiveMode(t *trial) (bool, string) {
	if !t.mpsd.gpu.Exclusive {
		t.skip("the GPU is not in that mode")
	}
	outside := t.spawn(t.bareLaunch()).tryContext()
	return outside.Code == cudaUnavailable, outside.String()
}

func clientList(t *trial) (bool, string) {
	pid := strconv.Itoa(t.connect(t.book(t.shareSize()).launch).pid)
	list, table := t.mps("get_client_list", t.server()), t.mps("ps")
	// The list may have the canary too.
	return slices.Contains(strings.Split(list, "\n"), pid) && strings.HasPrefix(table, "PID") && slices.Contains(strings.Fields(table), pid),
		fmt.Sprintf("for pid %s: %q and %q", pid, list, strings.Join(strings.Fields(table), " "))
}

func terminateIdle(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	answer := t.mps("terminate_client", t.server(), strconv.Itoa(c.pid))
	next := c.try("memory")
	return answer == "0" && next.Code == cudaTerminated, fmt.Sprintf("it printed %q; the client's next call: %s", answer, next)
}

func defaultsWait(t *trial) (bool, string) {
	t.mps("set_default_active_thread_percentage", "50")
	sms := t.connect(t.book(t.shareSize()).with(envCeiling, "")).context.SMs
	// Put back even after an error, for the sake of the next server.
	_, err := t.askMPS(t.ctx, t.controlDir(), "set_default_active_thread_percentage 100")
	t.ok(err)
	return sms == t.bare.SMs, fmt.Sprintf("%d of %d SMs after a default of 50%%", sms, t.bare.SMs)
}
