package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const statusTimeout = 5 * time.Second

// gpu is the part of a GPU in mpsd's status that the plugin needs.
type gpu struct {
	UUID    string `json:"uuid"`
	Model   string `json:"model"`
	Ready   bool   `json:"ready"`
	Problem string `json:"problem"`
	Usable  int    `json:"usableMiB"`
	Foreign int    `json:"foreignMiB"`
	Booked  load   `json:"booked"`
}

type load struct {
	Memory int `json:"memoryMiB"`
	Shares int `json:"shares"`
}

// node is what mpsd and the runtime wrapper know.
type node struct {
	mpsd http.Client
	// records is the wrapper's folder, which has a file of variables for each container with a share.
	records string
}

func newNode(socket, records string) *node {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	return &node{mpsd: http.Client{Transport: &http.Transport{DialContext: dial}, Timeout: statusTimeout}, records: records}
}

func (n *node) gpus(ctx context.Context) ([]gpu, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://mpsd/v1/status", nil)
	if err != nil {
		return nil, err
	}
	resp, err := n.mpsd.Do(req)
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	var status struct {
		Problem string `json:"problem"`
		GPUs    []gpu  `json:"gpus"`
	}
	if err := json.NewDecoder(resp.Body).Decode(&status); err != nil {
		return nil, fmt.Errorf("read mpsd's status (%s): %w", resp.Status, err)
	}
	if len(status.GPUs) == 0 {
		return nil, fmt.Errorf("mpsd has no GPU: %s", status.Problem)
	}
	return status.GPUs, nil
}

// devicesInUse returns the ids of the devices that running tasks were given. Nomad doesn't tell a plugin when one is free again.
func (n *node) devicesInUse() map[string]bool {
	used := map[string]bool{}
	files, _ := os.ReadDir(n.records) // There is none before the first share.
	for _, file := range files {
		record, _ := os.ReadFile(filepath.Join(n.records, file.Name())) // Its container may have just ended.
		env := map[string]string{}
		for variable := range strings.SplitSeq(string(record), "\x00") {
			name, value, _ := strings.Cut(variable, "=")
			env[name] = value
		}
		for number := range strings.FieldsFuncSeq(env[envDevices], func(r rune) bool { return r == ',' }) {
			used[deviceID(env["MPSHARE_GRANTED_GPUS"], number)] = true
		}
	}
	return used
}
