// Package nodefile reads and writes node files, which describe a node's GPUs for `mpshare plan`.
package nodefile

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/document"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/spelling"
)

const fileLimit document.Limit = 1

var versionPattern = regexp.MustCompile(`^[0-9]{1,6}(\.[0-9]{1,6})*$`)

// File is a node in the form that `mpshare gpus` prints and Parse reads.
type File struct {
	Driver node.Driver `json:"driver"`
	GPUs   []fileGPU   `json:"gpus"`
}

type fileGPU struct {
	UUID       string `json:"uuid"`
	Model      string `json:"model"`
	Memory     string `json:"memory"`
	SMs        int    `json:"sms"`
	Capability string `json:"capability"`
	Minor      int    `json:"minor"`
	Parent     string `json:"parent,omitempty"`
}

// From returns a node, ready to be marshalled as a node file.
func From(n node.Node) File {
	file := File{Driver: n.Driver, GPUs: make([]fileGPU, len(n.GPUs))}
	for i, g := range n.GPUs {
		file.GPUs[i] = fileGPU{g.UUID, g.Model, g.Memory.String(), g.SMs, g.Capability, g.Minor, g.Parent}
	}
	return file
}

// Load reads a node file.
func Load(path string) (node.Node, error) {
	data, err := document.ReadFile(path, fileLimit)
	if err != nil {
		return node.Node{}, fmt.Errorf("node file: %w", err)
	}
	n, err := Parse(data)
	if err != nil {
		return node.Node{}, fmt.Errorf("node file: %s: %w", path, err)
	}
	return n, nil
}

// Parse reads a node file's content, in YAML or JSON.
func Parse(data []byte) (node.Node, error) {
	root, err := document.One(data, fileLimit)
	if err != nil {
		return node.Node{}, err
	}
	var n node.Node
	var gpus document.Value
	err = root.Decode(document.Fields{
		"driver": version(&n.Driver, "580.126.09"),
		"gpus":   func(v document.Value) error { gpus = v; return nil },
	})
	if err != nil {
		return node.Node{}, err
	}
	if n.Driver == "" || !gpus.IsList() {
		return node.Node{}, errors.New("needs a driver and a list of gpus, as `mpshare gpus -o yaml` prints them")
	}
	seen := map[string]bool{}
	for _, item := range gpus.Items() {
		g, err := parseGPU(item)
		if err != nil {
			return node.Node{}, err
		}
		if seen[strings.ToLower(g.UUID)] {
			return node.Node{}, item.Errorf("uuid %s is there twice", g.UUID)
		}
		seen[strings.ToLower(g.UUID)] = true
		n.GPUs = append(n.GPUs, g)
	}
	return n, nil
}

func parseGPU(item document.Value) (node.GPU, error) {
	var g node.GPU
	err := item.Decode(document.Fields{
		"uuid":       document.Text(&g.UUID),
		"model":      document.Text(&g.Model),
		"memory":     document.Size(&g.Memory),
		"sms":        count(&g.SMs),
		"capability": version(&g.Capability, "8.9"),
		"minor":      count(&g.Minor),
		"parent":     document.Text(&g.Parent),
	})
	if err != nil {
		return node.GPU{}, err
	}
	if !node.IsUUID(g.UUID) {
		return node.GPU{}, item.Errorf("uuid %s is not like GPU-… or MIG-…", spelling.Quote(g.UUID))
	}
	return g, nil
}

func version[T ~string](target *T, example string) func(document.Value) error {
	return func(v document.Value) error {
		if err := document.Text(target)(v); err != nil {
			return err
		}
		if *target != "" && !versionPattern.MatchString(string(*target)) {
			return fmt.Errorf("is not a version like %s", example)
		}
		return nil
	}
}

func count(target *int) func(document.Value) error {
	return func(v document.Value) error {
		n, err := strconv.ParseUint(strings.TrimSpace(v.Text()), 10, 16)
		if err != nil {
			return errors.New("is not a whole number from 0 to 65535")
		}
		*target = int(n)
		return nil
	}
}
