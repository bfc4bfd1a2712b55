// Package cdispec gives each GPU a CDI name, making a spec where the node has
// none, and writes the specs that carry a grant's edits.
package cdispec

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"github.com/sirupsen/logrus"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

const (
	vendor      = "mpshare.dev"
	nodeKind    = "nvidia.com/gpu"
	ownKind     = vendor + "/gpu"
	shareKind   = vendor + "/share"
	ownSpec     = "mpshare-gpu.json"
	sharePrefix = "mpshare-share-"
	// retryInterval spaces out attempts at a spec, which take a search of the driver's files.
	retryInterval = 5 * time.Second
	// NoticeDelay is how long a runtime may take to notice a new spec.
	NoticeDelay = 100 * time.Millisecond
)

// Dir is the node's CDI specs.
type Dir struct {
	path    string
	hookDir string
	cache   *cdi.Cache

	// These are used by Names alone, which has one caller.
	generated []string
	failure   error
	failedAt  time.Time
}

// Open reads the node's specs, and writes its own in path. hookDir may have nvidia-cdi-hook.
func Open(path, hookDir string) (*Dir, error) {
	cache, err := cdi.NewCache(cdi.WithSpecDirs(cdi.DefaultStaticDir, path))
	return &Dir{path: path, hookDir: hookDir, cache: cache}, err
}

// Names returns the CDI name of each GPU that has one. The error says why the others have none.
func (d *Dir) Names(library *gpu.Library, uuids []string) (map[string]string, error) {
	names := map[string]string{}
	var missing []string
	for _, uuid := range uuids {
		if name := nodeKind + "=" + uuid; d.cache.GetDevice(name) != nil {
			names[uuid] = name
		} else {
			missing = append(missing, uuid)
		}
	}
	if len(missing) == 0 {
		return names, nil
	}
	nodes := library.Install.ControlNodes()
	if !slices.Contains(nodes, driver.UVMNode) {
		return names, problem.CDISpecMissing.New("it has no CDI spec, and mpsd can't make one until /dev/%s exists", driver.UVMNode).
			WithRemedy("if this lasts, run `nvidia-modprobe -u -c=0`")
	}
	covers := slices.Concat(nodes, missing)
	if _, err := os.Stat(filepath.Join(d.path, ownSpec)); err != nil || !slices.Equal(covers, d.generated) {
		if time.Since(d.failedAt) < retryInterval {
			return names, d.failure
		}
		if err := d.generate(library, missing); err != nil {
			d.failedAt, d.failure = time.Now(), problem.CDISpecMissing.New("it has no CDI spec, and mpsd can't make one (%v)", err).
				WithRemedy("run `nvidia-ctk cdi generate --output=%s/nvidia.yaml`", d.path)
			return names, d.failure
		}
		d.generated = covers
		time.Sleep(NoticeDelay)
	}
	for _, uuid := range missing {
		names[uuid] = ownKind + "=" + uuid
	}
	return names, nil
}

func (d *Dir) generate(library *gpu.Library, uuids []string) error {
	hook, ok := driver.CDIHook(d.hookDir)
	if !ok {
		return errors.New("nvidia-cdi-hook, of NVIDIA's container toolkit, is not installed")
	}
	namer, err := nvcdi.NewDeviceNamer(nvcdi.DeviceNameStrategyUUID)
	if err != nil {
		return err
	}
	quiet := logrus.New() // It warns of each optional file that a driver lacks.
	quiet.SetOutput(io.Discard)
	install := library.Install
	generator, err := nvcdi.New(
		nvcdi.WithMode(nvcdi.ModeNvml), nvcdi.WithNvmlLib(library.NVML()), nvcdi.WithLogger(quiet),
		nvcdi.WithVendor(vendor), nvcdi.WithClass("gpu"), nvcdi.WithDeviceNamers(namer),
		nvcdi.WithDriverRoot(install.Root), nvcdi.WithDevRoot(install.DeviceRoot()),
		nvcdi.WithLibrarySearchPaths([]string{install.LibraryDir}), nvcdi.WithNVIDIACDIHookPath(hook),
		nvcdi.WithLdconfigPath(ldconfig()), nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
	)
	if err != nil {
		return err
	}
	spec, err := generator.GetSpec(uuids...)
	if err != nil {
		return err
	}
	return d.write(spec.Raw(), ownSpec)
}

// ldconfig returns Talos's, or nothing to mean the usual one.
func ldconfig() string {
	const talos = "/usr/local/glibc/sbin/ldconfig"
	if _, err := os.Stat(talos); err == nil {
		return talos
	}
	return ""
}

func (d *Dir) write(spec *specs.Spec, name string) (err error) {
	if spec.Version, err = specs.MinimumRequiredVersion(spec); err != nil {
		return err
	}
	return d.cache.WriteSpec(spec, name)
}

// RemoveOwn removes the spec that Names made, whose paths a new driver would not have.
func (d *Dir) RemoveOwn() error { return d.cache.RemoveSpec(ownSpec) }

// Share returns the name of a CDI device that makes these edits, and whether its spec was written just now.
// The name follows from the content, so that a retry finds the spec that the first try wrote.
func (d *Dir) Share(holder string, edits specs.ContainerEdits) (device string, fresh bool, err error) {
	content, err := json.Marshal(edits)
	if err != nil {
		return "", false, err
	}
	sum := sha256.Sum256(content)
	name := fmt.Sprintf("%s-%x", holder, sum[:8])
	device, file := shareKind+"="+name, sharePrefix+name+".json"
	if _, err := os.Stat(filepath.Join(d.path, file)); err == nil {
		return device, false, nil
	}
	spec := &specs.Spec{Kind: shareKind, Devices: []specs.Device{{Name: name, ContainerEdits: edits}}}
	return device, true, d.write(spec, file)
}

// RemoveShares removes the specs of every holder that keep doesn't want.
func (d *Dir) RemoveShares(keep func(holder string) bool) error {
	entries, err := os.ReadDir(d.path)
	if os.IsNotExist(err) {
		return nil
	}
	for _, entry := range entries {
		name, ours := strings.CutPrefix(entry.Name(), sharePrefix)
		if holder, _, _ := strings.Cut(name, "-"); ours && !keep(holder) {
			err = errors.Join(err, d.cache.RemoveSpec(entry.Name()))
		}
	}
	return err
}
