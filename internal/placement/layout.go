// Package placement decides which GPUs a pod's shares get. All of them are placed, or none is, and
// if any assignment fits, Place finds it or says that it ran out of steps. It keeps no state: mpsd
// and `mpshare plan` each hold the bookings, and so get the same answers.
package placement

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/request"
)

// MaxShares is how many shares one GPU takes, as MPS takes that many clients on every driver.
const MaxShares = 48

// ClientLimit is how many clients MPS takes on one GPU.
func ClientLimit(driver node.Driver) int {
	if driver.Branch() >= 590 {
		return 60
	}
	return MaxShares
}

// FreeSlots is how many more shares a GPU takes. Each needs room for one MPS client, whether it has one yet or not.
func FreeSlots(g booking.GPU) int {
	return max(min(MaxShares, cmp.Or(g.ClientLimit, MaxShares)-g.ExtraClients)-g.Booked.Shares, 0)
}

// Layout returns a node's GPUs with nothing booked.
func Layout(n node.Node, cfg config.Config) []booking.GPU {
	gpus := make([]booking.GPU, len(n.GPUs))
	for i, selected := range cfg.GPUs.Selected(n) {
		g := booking.GPU{GPU: n.GPUs[i], Index: i}
		switch {
		case !selected:
			g.UnusableCode, g.Unusable = booking.NotSelected, "not in the config's gpus"
		case g.IsBeforeVolta():
			g.UnusableCode, g.Unusable = booking.TooOld, "older than Volta"
		case g.Memory <= 0:
			g.UnusableCode, g.Unusable = booking.NoMemoryFigure, "no memory figure"
		default:
			g.Usable = max(g.Memory-cfg.ReserveMemory, 0)
			g.Pool = poolOf(g.GPU, cfg.Pools)
		}
		gpus[i] = g
	}
	return gpus
}

func poolOf(g node.GPU, pools config.Pools) string {
	switch {
	case g.IsMIG() || pools == config.PerGPU:
		return fileName(g.UUID)
	case pools == config.PerModel:
		return fileName(strings.Join(request.Words(g.Model), "-"))
	}
	return string(config.Shared)
}

var unsafeInName = regexp.MustCompile(`[^A-Za-z0-9._-]`)

// fileName keeps a pool's name short, as MPS's sockets lie under it. A hash keeps changed names apart.
func fileName(name string) string {
	const longest, hashBytes = 48, 4
	safe := unsafeInName.ReplaceAllString(name, "_")
	if safe == name && name != "" && len(name) <= longest {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s_%x", safe[:min(len(safe), longest-2*hashBytes-1)], sum[:hashBytes])
}
