package ledger

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
)

// Node is what mpsd has done to the node's GPUs.
type Node struct {
	// Modes has the compute mode to put back, as NVML numbers it, for each GPU whose mode was changed.
	Modes map[string]int `json:"modes,omitempty"`
	// DrainAll covers GPUs yet to be found too.
	DrainAll bool     `json:"drainAll,omitempty"`
	Drained  []string `json:"drained,omitempty"`
	// DrainedFor is the cause of an automatic drain of the whole node.
	DrainedFor string `json:"drainedFor,omitempty"`
	// Xids has the critical error that each failed card reported.
	Xids map[string]uint64 `json:"xids,omitempty"`
	// Pools are those that were running, to be started the same way for the containers that use them.
	Pools []Pool `json:"pools,omitempty"`
	// Seen is the node as last found, for while the driver is closed.
	Seen node.Node `json:"-"`
}

// Pool is how an MPS daemon was started.
type Pool struct {
	Name      string   `json:"name"`
	GPUs      []string `json:"gpus"`
	MultiUser bool     `json:"multiUser,omitempty"`
	SharedShm bool     `json:"sharedShm,omitempty"`
}

func (l Ledger) nodePath() string   { return filepath.Join(l.dir, "node.json") }
func (l Ledger) configPath() string { return filepath.Join(l.dir, "applied-config.json") }

// SaveNode writes the node's record.
func (l Ledger) SaveNode(n Node) error { return write(l.nodePath(), l.boot, storeNode(n)) }

// Node reads the node's record, which is empty at the first start of a boot.
func (l Ledger) Node() (Node, error) {
	n, err := read[storedNode](l.nodePath(), l.boot)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errOtherBoot) {
		err = nil
	}
	return loadNode(n), err
}

// SaveConfig records the config that mpsd runs with, in the form that its API has.
func (l Ledger) SaveConfig(c config.Config) error { return write(l.configPath(), l.boot, c) }

// Config returns the config that the last mpsd of this boot ran with.
func (l Ledger) Config() (config.Config, error) { return read[config.Config](l.configPath(), l.boot) }

// HasHolders reports whether any holder has a record, readable or not.
func (l Ledger) HasHolders() bool {
	entries, _ := os.ReadDir(l.holderDir())
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return !strings.HasPrefix(entry.Name(), ".") })
}

// CheckWritable says why a holder's record could not be written now.
func (l Ledger) CheckWritable() error {
	probe := filepath.Join(l.holderDir(), ".probe")
	if err := write(probe, l.boot, struct{}{}); err != nil {
		return err
	}
	return os.Remove(probe)
}
