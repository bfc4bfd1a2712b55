package cdispec

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	specs "tags.cncf.io/container-device-interface/specs-go"
)

const (
	shareKind   = vendor + "/share"
	sharePrefix = "mpshare-share-"
)

// Share returns the name of a CDI device that makes these edits.
// The name follows from the content, so that a retry finds the spec that the first try wrote.
func (d *Dir) Share(holder string, edits specs.ContainerEdits) (device string, err error) {
	content, err := json.Marshal(edits)
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(content)
	name := fmt.Sprintf("%s-%x", holder, sum[:8])
	device, file := shareKind+"="+name, sharePrefix+name+".json"
	if _, err := os.Stat(filepath.Join(d.path, file)); err == nil {
		return device, nil
	}
	spec := &specs.Spec{Kind: shareKind, Devices: []specs.Device{{Name: name, ContainerEdits: edits}}}
	return device, d.write(spec, file)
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
