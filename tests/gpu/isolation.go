package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

const ownServer = "isolation=server"

// isolationChecks are the promises of a server of one's own.
var isolationChecks = []probe{
	{name: "own-server", claim: "A share gets a server of its own beside the shared one, which stops when it is freed.", run: ownServerRuns},
	{name: "own-limits", claim: "Its limits hold when the variables are as granted, dropped or raised.", run: ownLimits},
	{name: "own-ceiling", claim: "Its ceiling on the daemon and in the variable don't multiply.", run: ownCeiling},
	{name: "own-server-memory", claim: "Its server takes at most 80Mi, so a full share is within its booking.", run: ownServerMemory},
	{name: "own-user", claim: "It may have another uid than the shared server's clients.", run: ownUser},
}

// needSecondServer skips a trial for which mpsd would change a compute mode that the kit was told to leave.
func (t *trial) needSecondServer() {
	if t.leaveMode {
		t.needSharedMode()
	}
}

func (t *trial) bookOwn(keys ...string) *share {
	t.needSecondServer()
	return t.book(t.shareSize(), append(keys, ownServer)...)
}

// ownLimit is what a process of such a share may take.
func (t *trial) ownLimit() size.MiB { return t.shareSize() - booking.ServerMemory }

func (s *share) ownServerPID() (pid int) {
	if !s.t.eventually(func() bool {
		if servers := s.status().Servers; len(servers) > 0 {
			pid = servers[0].ServerPID
		}
		return pid != 0
	}) {
		s.t.ok(errors.New("mpsd shows no server for the share"))
	}
	return pid
}

func ownServerRuns(t *trial) (bool, string) {
	shared, s := t.connect(t.book(t.shareSize()).launch), t.bookOwn()
	c := t.connect(s.launch)
	server, kernels := s.ownServerPID(), c.alsoInfers()
	_, underMPS := find(t.nvml().MPS, c.pid)
	apart := server != t.mpsd.pool.ServerPID && !slices.Contains(strings.Fields(t.mps("get_client_list", t.server())), strconv.Itoa(c.pid))
	stopClients(c)
	s.release()
	stopped := t.eventually(func() bool {
		view := t.nvml()
		_, listed := find(view.Compute, server)
		return !listed && (!t.mpsd.gpu.Exclusive || view.modeName() == "EXCLUSIVE_PROCESS")
	})
	return underMPS && apart && stopped, fmt.Sprintf("server %d beside %s: %s; under MPS %t, apart %t; stopped, with the mode as before, %t; "+
		"the shared one's client: %s", server, t.server(), kernels, underMPS, apart, stopped, shared.alsoInfers())
}

func ownLimits(t *trial) (bool, string) {
	s, held, saw := t.bookOwn("compute=25"), true, []string{}
	for _, variant := range []struct {
		name string
		launch
	}{
		{"as granted", s.launch},
		{"dropped", s.with(envLimit, "").with(envCeiling, "")},
		{"raised", s.with(envLimit, fmt.Sprintf("0=%dM", int64(2*t.shareSize()))).with(envCeiling, "100")},
	} {
		c := t.connect(variant.launch)
		got := c.must("fill", int64(2*t.shareSize())).Filled
		c.must("free")
		held = held && got <= t.ownLimit() && got >= t.ownLimit()-contextAllowance && c.context.SMs <= t.quarter()
		saw = append(saw, fmt.Sprintf("%s, %s and %d SMs", variant.name, got, c.context.SMs))
	}
	return held, fmt.Sprintf("of %s and 25%%: %s", t.ownLimit(), strings.Join(saw, "; "))
}

func ownCeiling(t *trial) (bool, string) {
	want := t.connect(t.book(t.shareSize(), "compute=50").launch).context.SMs
	got := t.connect(t.bookOwn("compute=50").launch).context.SMs
	return got == want, fmt.Sprintf("at 50%%, %d SMs in its own server and %d in the shared one", got, want)
}

func ownServerMemory(t *trial) (bool, string) {
	s := t.bookOwn()
	c := t.connect(s.launch)
	c.alsoInfers()
	c.must("fill", int64(t.shareSize()))
	pid := s.ownServerPID()
	view := t.nvml()
	server, _ := find(view.Compute, pid)
	own, _ := find(view.MPS, c.pid)
	if server.Used <= 0 || own.Used <= 0 {
		t.skip("NVML has no figure for the server or its client")
	}
	return server.Used <= booking.ServerMemory && server.Used+own.Used <= t.shareSize()+booking.Slack,
		fmt.Sprintf("the server has %s and its client %s, of %s", server.Used, own.Used, t.shareSize())
}

func ownUser(t *trial) (bool, string) {
	root := t.connect(t.book(t.shareSize()).launch)
	c := t.connect(t.bookOwn().withArgs("-u", nobody))
	kernels := c.alsoInfers()
	binds, saw := c.limitBinds(t.ownLimit())
	root.must("memory")
	return binds, fmt.Sprintf("uid %s: %s; %s", nobody, saw, kernels)
}

func faultStaysIn(t *trial) (bool, string) {
	return t.faultStays(t.worker(t.bookOwn().launch), t.worker(t.book(t.shareSize()).launch))
}

func faultStaysOut(t *trial) (bool, string) {
	return t.faultStays(t.worker(t.book(t.shareSize()).launch), t.worker(t.bookOwn().launch))
}

// faultStays has the neighbour work through the fault, and through what mpsd then does about it.
func (t *trial) faultStays(c, neighbour *client) (bool, string) {
	if t.err != nil {
		return false, ""
	}
	own, during := faultBeside(c, neighbour)
	after := neighbour.try("infer", smallBatch, neighbourTime.Milliseconds())
	return !during.failed() && !after.failed(), fmt.Sprintf("the client: %s; the neighbour: %s, and then %s", own, during, after)
}
