package api

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// RouteReport takes a PluginReport. The first release doesn't have it.
const RouteReport = "/v1/report"

// These files of mpsd's state directory have what the NRI plugin has reported, and show that one has connected.
const (
	ReportsFile    = "plugin.json"
	PluginSeenFile = "plugin-seen"
)

// PluginReport is what the NRI plugin, which can write no file, has mpsd keep.
type PluginReport struct {
	// SkipLists are the values that skipContainers has had, oldest first.
	SkipLists []SkipList           `json:"skipLists"`
	Ungranted []UngrantedContainer `json:"ungranted,omitempty"`
}

// SkipList is a value of skipContainers, and when the plugin began to use it.
type SkipList struct {
	Since    time.Time `json:"since"`
	Patterns []string  `json:"patterns"`
}

// UngrantedContainer is one that asked for a share and started without it.
type UngrantedContainer struct {
	// At is when it was found.
	At        time.Time `json:"at"`
	Holder    Holder    `json:"holder"`
	Container string    `json:"container"`
	// ID is the runtime's. mpsd counts each once, however often it is reported.
	ID      string `json:"id"`
	Message string `json:"message"`
}

// Report passes on what the NRI plugin has found.
func (c *Client) Report(ctx context.Context, report PluginReport) error {
	_, err := call[struct{}](ctx, c, http.MethodPost, RouteReport, report)
	return err
}

// ReadSkipLists returns the lists that were last reported to the mpsd of this socket, which need not be running.
func ReadSkipLists(socket string) ([]SkipList, error) {
	data, err := os.ReadFile(filepath.Join(filepath.Dir(socket), ReportsFile))
	if err != nil {
		return nil, err
	}
	var file struct {
		Record PluginReport `json:"record"`
	}
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	return file.Record.SkipLists, nil
}
