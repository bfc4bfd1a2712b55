package kernel

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/node"
)

// Majors that Linux sets aside for local use, so that opening one reaches no real driver.
const (
	gpuMajor  = 120
	uvmMajor  = 121
	capsMajor = 122
)

// DeviceNode is a character device under /dev.
type DeviceNode struct {
	Path         string
	Major, Minor uint32
	// Capability names a MIG capability as /proc/driver/nvidia-caps does.
	Capability string
}

// ControlNodes returns the nodes that come with any GPU. CUDA needs the first two.
func ControlNodes() []DeviceNode {
	return []DeviceNode{
		{Path: "/dev/nvidiactl", Major: gpuMajor, Minor: 255},
		{Path: "/dev/nvidia-uvm", Major: uvmMajor},
		{Path: "/dev/nvidia-uvm-tools", Major: uvmMajor, Minor: 1},
	}
}

// Device is a card or a MIG device.
type Device struct {
	node.GPU
	// index counts among cards, or among one card's MIG devices.
	index int
	// card is the device itself, unless it is a MIG device.
	card *Device
	migs []*Device
	mode int
}

// Hardware is a node's cards and MIG devices. A device's place in it is its NVML handle.
type Hardware []*Device

// NewHardware adds the cards that a node file only names as parents.
func NewHardware(gpus []node.GPU) Hardware {
	var h Hardware
	for _, gpu := range gpus {
		if !gpu.IsMIG() {
			h.addCard(gpu)
			continue
		}
		card := h.byUUID(gpu.Parent)
		if card == nil {
			model, _, _ := strings.Cut(gpu.Model, " MIG ")
			card = h.addCard(node.GPU{UUID: gpu.Parent, Model: model, Capability: gpu.Capability, Minor: gpu.Minor})
		}
		mig := &Device{GPU: gpu, index: len(card.migs), card: card}
		card.migs = append(card.migs, mig)
		card.Memory += gpu.Memory
		card.SMs += gpu.SMs
		h = append(h, mig)
	}
	return h
}

func (h *Hardware) addCard(gpu node.GPU) *Device {
	card := &Device{GPU: gpu, index: len(h.cards())}
	card.card = card
	*h = append(*h, card)
	return card
}

func (h Hardware) where(keep func(*Device) bool) Hardware {
	return slices.DeleteFunc(slices.Clone(h), func(d *Device) bool { return !keep(d) })
}

func (h Hardware) cards() Hardware { return h.where(func(d *Device) bool { return !d.IsMIG() }) }

// GPUs returns the devices that CUDA can use: the node file's entries.
func (h Hardware) GPUs() Hardware { return h.where(func(d *Device) bool { return len(d.migs) == 0 }) }

func (h Hardware) at(i int) *Device {
	if i < 0 || i >= len(h) {
		return nil
	}
	return h[i]
}

func (h Hardware) byUUID(uuid string) *Device {
	return h.at(slices.IndexFunc(h, func(d *Device) bool { return d.UUID == uuid }))
}

// named finds a device by its number, or by a start of its UUID that no other has.
func (h Hardware) named(name string) *Device {
	if i, err := strconv.Atoi(name); err == nil {
		return h.at(i)
	}
	if matches := h.where(func(d *Device) bool { return strings.HasPrefix(d.UUID, name) }); name != "" && len(matches) == 1 {
		return matches[0]
	}
	return nil
}

// IndexName is the device's name by position: 0 for a card, 0:1 for a MIG device.
func (d *Device) IndexName() string {
	if d.IsMIG() {
		return fmt.Sprintf("%d:%d", d.card.index, d.index)
	}
	return strconv.Itoa(d.index)
}

// Nodes returns the nodes that a process needs for this device, beside the control nodes.
func (d *Device) Nodes() []DeviceNode {
	nodes := []DeviceNode{{Path: fmt.Sprintf("/dev/nvidia%d", d.Minor), Major: gpuMajor, Minor: uint32(d.Minor)}}
	if !d.IsMIG() {
		return nodes
	}
	// The real driver's numbering: 135 minors for a card, and 9 for a GPU instance.
	instance, _ := d.instance()
	for i, level := range []string{"", "ci0/"} {
		minor := 3 + 135*d.Minor + 9*instance + i
		nodes = append(nodes, DeviceNode{
			Path:  fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", minor),
			Major: capsMajor, Minor: uint32(minor),
			Capability: fmt.Sprintf("gpu%d/gi%d/%saccess", d.Minor, instance, level),
		})
	}
	return nodes
}

// instance returns the ids of the device's GPU instance and compute instance.
func (d *Device) instance() (gpu, compute int) {
	const none = 0xFFFFFFFF
	if !d.IsMIG() {
		return none, none
	}
	return d.index + 1, 0
}

func (d *Device) bytes() int { return int(d.Memory) * mib }

// bus numbers the card on PCI, far from where a machine's own devices usually are.
func (d *Device) bus() int { return 0xa0 + d.card.index }

// capability is the compute capability times ten.
func (d *Device) capability() int {
	n, _ := strconv.Atoi(strings.Replace(d.Capability, ".", "", 1))
	return n
}

func (d *Device) cores() int {
	if c := d.capability(); c == 60 || c >= 70 && c <= 80 {
		return 64 * d.SMs
	}
	return 128 * d.SMs
}

func (d *Device) canMIG() bool {
	return len(d.migs) > 0 || slices.Contains([]int{80, 90, 100}, d.capability())
}

var migProfile = regexp.MustCompile(`(\d)g\.`)

func (d *Device) slices() int {
	if match := migProfile.FindStringSubmatch(d.Model); match != nil {
		return int(match[1][0] - '0')
	}
	return 1
}
