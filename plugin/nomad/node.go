package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	// silenceTimeout is five of mpsd's heartbeats.
	silenceTimeout = 5 * time.Second
	// reconnectInterval is also how often an older mpsd, which answers once and closes, is asked.
	reconnectInterval = time.Second
)

// gpu is the part of a GPU in mpsd's status that the plugin needs.
type gpu struct {
	UUID    string `json:"uuid"`
	Model   string `json:"model"`
	Ready   bool   `json:"ready"`
	Problem string `json:"problem"`
	Usable  int    `json:"usableMiB"`
	Foreign int    `json:"foreignMiB"`
	Booked  load   `json:"booked"`
	// settings are the node's.
	settings settings
}

type load struct {
	Memory  int `json:"memoryMiB"`
	Shares  int `json:"shares"`
	Compute int `json:"compute"`
}

// settings is the part of mpsd's config that says what compute a task books.
type settings struct {
	ComputeOvercommit float64 `json:"computeOvercommit"`
	Defaults          struct {
		Compute string `json:"compute"`
	} `json:"defaults"`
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
	return &node{mpsd: http.Client{Transport: &http.Transport{DialContext: dial}}, records: records}
}

// reading is the node's GPUs, or why they are not known.
type reading struct {
	gpus []gpu
	err  error
}

// watch sends a reading whenever mpsd's status changes or can't be had, until ctx ends.
func (n *node) watch(ctx context.Context, readings chan<- reading) {
	send := func(r reading) {
		select {
		case readings <- r:
		case <-ctx.Done():
		}
	}
	for ctx.Err() == nil {
		if err := n.watchOnce(ctx, send); err != nil {
			send(reading{err: err})
		}
		time.Sleep(reconnectInterval)
	}
}

func (n *node) watchOnce(ctx context.Context, send func(reading)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(silenceTimeout, cancel)
	defer silence.Stop()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://mpsd/v1/status?watch=true", nil)
	if err != nil {
		return err
	}
	resp, err := n.mpsd.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	lines := bufio.NewScanner(resp.Body)
	lines.Buffer(nil, math.MaxInt)
	for lines.Scan() {
		silence.Stop()
		if len(lines.Bytes()) > 0 { // An empty line is a heartbeat.
			send(parseStatus(lines.Bytes()))
		}
		silence.Reset(silenceTimeout)
	}
	return lines.Err()
}

func parseStatus(line []byte) reading {
	var status struct {
		Problem string   `json:"problem"`
		GPUs    []gpu    `json:"gpus"`
		Config  settings `json:"config"`
	}
	if err := json.Unmarshal(line, &status); err != nil {
		return reading{err: fmt.Errorf("read mpsd's status: %w", err)}
	}
	for i := range status.GPUs {
		status.GPUs[i].settings = status.Config
	}
	if len(status.GPUs) == 0 {
		return reading{err: fmt.Errorf("mpsd has no GPU: %s", status.Problem)}
	}
	return reading{gpus: status.GPUs}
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
