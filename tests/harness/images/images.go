// Package images builds the container images that tests run.
package images

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

// The images' programs, in a checkout.
const (
	GPUClient = "bin/simulator/gpu-client"
	busybox   = ".tools/bin/busybox"
)

// images share one layer, of busybox and gpu-client.
var images = []struct {
	name string
	env  []string
}{
	{name: "localhost/pause:test", env: []string{"PAUSE=1"}},
	{name: "localhost/workload:test"},
	{name: "localhost/preset:test", env: []string{
		"CUDA_MPS_PIPE_DIRECTORY=/tmp/from-image",
		"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=99999M",
		"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=99",
		"CUDA_MPS_CLIENT_PRIORITY=1",
		"NVIDIA_VISIBLE_DEVICES=all",
	}},
}

// idle runs until it is told to stop. A plain sleep, as pid 1, would ignore SIGTERM.
var idle = []string{"sh", "-c", "trap 'exit 0' TERM INT; sleep inf & wait"}

type imageConfig struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Config       struct {
		Env, Cmd []string
	} `json:"config"`
	RootFS struct {
		Type    string   `json:"type"`
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
}

type manifestEntry struct {
	Config           string
	Layers, RepoTags []string
}

type tarEntry struct {
	header tar.Header
	data   []byte
}

func regular(name string, data []byte) tarEntry {
	return tarEntry{tar.Header{Name: name, Mode: 0o755, Size: int64(len(data))}, data}
}

// Names lists the images.
func Names() (names []string) {
	for _, image := range images {
		names = append(names, image.name)
	}
	return names
}

// Write saves the images in "docker save" format, which containerd, podman and Docker all load.
func Write(path, checkout string) error {
	layer, err := imageLayer(checkout)
	if err != nil {
		return err
	}
	config := imageConfig{OS: "linux", Architecture: runtime.GOARCH}
	config.Config.Cmd = idle
	config.RootFS.Type, config.RootFS.DiffIDs = "layers", []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer))}

	entries := []tarEntry{regular("layer.tar", layer)}
	var manifest []manifestEntry
	for _, image := range images {
		config.Config.Env = append([]string{"PATH=/usr/bin:/bin"}, image.env...)
		data, err := json.Marshal(config)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("%x.json", sha256.Sum256(data))
		entries = append(entries, regular(name, data))
		manifest = append(manifest, manifestEntry{name, []string{"layer.tar"}, []string{image.name}})
	}
	data, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	archive, err := pack(append(entries, regular("manifest.json", data)))
	if err != nil {
		return err
	}
	return os.WriteFile(path, archive, 0o644)
}

func imageLayer(checkout string) ([]byte, error) {
	entries := []tarEntry{
		{header: tar.Header{Name: "bin/", Mode: 0o755}},
		{header: tar.Header{Name: "etc/", Mode: 0o755}},
		{header: tar.Header{Name: "tmp/", Mode: 0o1777}},
	}
	for _, program := range []string{busybox, GPUClient} {
		data, err := os.ReadFile(filepath.Join(checkout, program))
		if err != nil {
			return nil, err
		}
		entries = append(entries, regular("bin/"+filepath.Base(program), data))
	}
	applets, err := exec.Command(filepath.Join(checkout, busybox), "--list").Output()
	if err != nil {
		return nil, err
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			entries = append(entries, tarEntry{header: tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}})
		}
	}
	return pack(entries)
}

func pack(entries []tarEntry) ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, entry := range entries {
		if err := w.WriteHeader(&entry.header); err != nil {
			return nil, err
		}
		if _, err := w.Write(entry.data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}
