// Package node describes a node's GPUs, as mpsd finds them and a node file lists them.
package node

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/size"
)

// Node is a driver and its GPUs, in the node's order, which is PCI order.
type Node struct {
	Driver Driver `json:"driver"`
	GPUs   []GPU  `json:"gpus"`
}

// Driver is a driver's version, such as 580.126.09.
type Driver string

// Branch is the version's first number, or 0 if it has none.
func (d Driver) Branch() int {
	first, _, _ := strings.Cut(string(d), ".")
	branch, _ := strconv.Atoi(first)
	return branch
}

// HasMultiUser reports whether this driver's MPS can serve several uids at once.
func (d Driver) HasMultiUser() bool { return d.Branch() >= 555 }

// NeedsSharedShm reports whether MPS's clients must see the server's /dev/shm.
func (d Driver) NeedsSharedShm() bool { return d.Branch() < 580 }

// GPU is a whole card or a MIG device.
type GPU struct {
	UUID  string `json:"uuid"`
	Model string `json:"model"`
	// Memory is already less the driver's reservation. It is 0 where NVML has no figure.
	Memory size.MiB `json:"memoryMiB"`
	// SMs is 0 where the count is unknown.
	SMs        int    `json:"sms"`
	Capability string `json:"capability"`
	// Minor numbers the card's device node, /dev/nvidiaN.
	Minor int `json:"minor"`
	// Parent is the card's UUID, for a MIG device only.
	Parent string `json:"parent,omitempty"`
}

// IsMIG reports whether the GPU is a MIG device.
func (g GPU) IsMIG() bool { return g.Parent != "" || strings.HasPrefix(g.UUID, "MIG-") }

// Card is the UUID of the card that a MIG device is part of, or else its own.
func (g GPU) Card() string { return cmp.Or(g.Parent, g.UUID) }

// SMsUnder is how many SMs a client gets under a ceiling, which is a percentage. It is 0 where the count is unknown.
func (g GPU) SMsUnder(ceiling int) int { return g.SMs * ceiling / 100 }

// Name is what messages call the GPU at this place in the node's order: GPU 0 (Tesla T4).
func (g GPU) Name(index int) string { return "GPU " + strconv.Itoa(index) + " (" + g.Model + ")" }

// IsBeforeVolta reports whether the GPU is known to be too old for MPS's limits.
func (g GPU) IsBeforeVolta() bool {
	first, _, _ := strings.Cut(g.Capability, ".")
	major, err := strconv.Atoi(first)
	return err == nil && major < 7
}

var uuidPattern = regexp.MustCompile(`^(?i:GPU|MIG)-[A-Za-z0-9._/-]+$`)

// IsUUID reports whether text has the form of a GPU's or a MIG device's UUID, in any case.
func IsUUID(text string) bool {
	const longest = 104
	return len(text) <= longest && uuidPattern.MatchString(text)
}
