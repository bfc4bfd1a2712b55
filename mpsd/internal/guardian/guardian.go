// Package guardian makes an MPS client's death harmless to its neighbours. The driver tears a client down when its
// last descriptor is released, and work that is running then faults the whole server. So a process of our own keeps
// copies of each client's descriptors until the work that it had queued has had time to finish.
//
// Each mpsd starts a guardian, tells it the clients, and then retires the guardians before it. A guardian
// whose mpsd has gone goes on with the clients that it has, and exits after the last of them.
package guardian

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

// Name is the guardian's process name. It is mpsd's own program.
const Name = "mpsd-guardian"

// The guardian's environment.
const (
	envStateDir = "MPSHARE_GUARDIAN_OF"
	envHold     = "MPSHARE_GUARDIAN_HOLD"
)

// request is a line from mpsd. It has every client to guard: any other is let go at once.
type request struct {
	Serial  int       `json:"serial"`
	Clients []proc.ID `json:"clients"`
}

// report is a line to mpsd, after each request and each change.
type report struct {
	// Serial is that of the latest request.
	Serial int `json:"serial"`
	// Pending counts the clients whose descriptors have yet to be copied.
	Pending int `json:"pending"`
	// Dead has the clients that have died, and are still held.
	Dead []proc.ID `json:"dead,omitempty"`
	// Error says why some client is not guarded.
	Error string `json:"error,omitempty"`
}

type guardian struct {
	hold    time.Duration
	filter  filter
	changed wait.Trigger
	running sync.WaitGroup

	// mu guards the rest, and each client's state.
	mu      sync.Mutex
	serial  int
	clients map[proc.ID]*client
	retired bool
}

// Main is the guardian's process. SIGTERM retires it: it lets go of the living, and exits once the dead have had their time.
func Main() int {
	hold, err := time.ParseDuration(os.Getenv(envHold))
	if err != nil {
		return 2
	}
	signal.Ignore(syscall.SIGPIPE, syscall.SIGHUP)
	retired, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	serve(retired, hold, gpuDescriptors, os.Stdin, os.Stdout)
	return 0
}

// serve returns once it holds nothing, and either in has ended or retired has.
func serve(retired context.Context, hold time.Duration, f filter, in io.Reader, out io.WriteCloser) {
	g := &guardian{hold: hold, filter: f, changed: wait.NewTrigger(), clients: map[proc.ID]*client{}}
	connected, disconnect := context.WithCancel(retired)
	defer disconnect()
	go func() {
		defer disconnect()
		for requests := json.NewDecoder(in); ; {
			var req request
			if requests.Decode(&req) != nil {
				return
			}
			g.apply(retired, req)
		}
	}()
	go func() {
		for reports := json.NewEncoder(out); g.changed.Wait(connected, time.Hour); {
			_ = reports.Encode(g.report()) // If mpsd has gone, the next read says so.
		}
	}()
	<-connected.Done()
	_ = out.Close()
	g.mu.Lock()
	g.retired = true
	g.mu.Unlock()
	g.running.Wait()
}

func (g *guardian) apply(retired context.Context, req request) {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.changed.Fire()
	if g.retired {
		return
	}
	g.serial = req.Serial
	wanted := map[proc.ID]bool{}
	for _, id := range req.Clients {
		wanted[id] = true
		if g.clients[id] != nil {
			continue
		}
		ctx, letGo := context.WithCancel(context.WithoutCancel(retired))
		c := &client{guardian: g, ID: id, letGo: letGo, pending: true}
		g.clients[id] = c
		g.running.Go(func() {
			defer letGo()
			c.guard(ctx, retired.Done())
			g.update(func() { delete(g.clients, id) })
		})
	}
	for id, c := range g.clients {
		if !wanted[id] {
			c.letGo()
		}
	}
}

func (g *guardian) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	g.changed.Fire()
}

func (g *guardian) report() report {
	g.mu.Lock()
	defer g.mu.Unlock()
	r, causes := report{Serial: g.serial}, []string{""}
	for id, c := range g.clients {
		switch {
		case c.dead:
			r.Dead = append(r.Dead, id)
		case c.pending:
			r.Pending++
		case c.failure != "":
			causes = append(causes, c.failure)
		}
	}
	r.Error = slices.Max(causes)
	return r
}
