//go:build node

// Package talos tests the images, the Talos extension and the machine-config patches.
package talos

import (
	"archive/tar"
	"bytes"
	"cmp"
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/tests/harness"
)

const (
	extensionArchive = "dist/mpshare-talos-extension.tar"
	serviceDir       = "rootfs/usr/local/etc/containers"
)

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

type file struct {
	*tar.Header
	data []byte
}

// service has the keys that Talos allows a host-mode service, as far as ours use them.
type service struct {
	Name, RunnerMode, Restart string
	Container                 struct {
		Entrypoint        string
		Args, Environment []string
	}
	Depends []struct{ Service string }
}

func arches() []string { return strings.Fields(cmp.Or(os.Getenv("IMAGE_ARCHES"), runtime.GOARCH)) }

// readImage checks an archive's digests, and returns the files of its image for one architecture.
func readImage(t *testing.T, archive, arch string) map[string]file {
	t.Helper()
	dir := t.TempDir()
	out, err := exec.Command("tar", "-xf", harness.Path(archive), "-C", dir).CombinedOutput()
	require.NoError(t, err, `%srun "make image talos-extension"`, out)
	top, err := layout.ImageIndexFromPath(dir)
	require.NoError(t, err)
	require.Len(t, entries(t, top), 1)
	index, err := top.ImageIndex(entries(t, top)[0].Digest)
	require.NoError(t, err)
	at := slices.IndexFunc(entries(t, index), func(d v1.Descriptor) bool { return d.Platform.String() == "linux/"+arch })
	require.NotEqual(t, -1, at, "%s has no image for %s", archive, arch)
	image, err := index.Image(entries(t, index)[at].Digest)
	require.NoError(t, err)
	require.NoError(t, validate.Image(image))

	content := mutate.Extract(image)
	defer content.Close()
	files := map[string]file{}
	for reader := tar.NewReader(content); ; {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		require.NoError(t, err)
		data, err := io.ReadAll(reader)
		require.NoError(t, err)
		files[path.Clean(header.Name)] = file{header, data}
	}
}

func entries(t *testing.T, index v1.ImageIndex) []v1.Descriptor {
	t.Helper()
	manifest, err := index.IndexManifest()
	require.NoError(t, err)
	return manifest.Manifests
}

func services(t *testing.T, files map[string]file) (found []service) {
	t.Helper()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if path.Dir(name) == serviceDir {
			var s service
			require.NoError(t, yaml.UnmarshalStrict(files[name].data, &s), name)
			found = append(found, s)
		}
	}
	return found
}

// requireProgram checks that a file runs on an architecture, and returns whether it needs the host's loader.
func requireProgram(t *testing.T, files map[string]file, name, arch string) (dynamic bool) {
	t.Helper()
	require.Contains(t, files, name)
	require.EqualValues(t, 0o755, files[name].Mode, name)
	program, err := elf.NewFile(bytes.NewReader(files[name].data))
	require.NoError(t, err, name)
	require.Equal(t, machines[arch], program.Machine, name)
	return program.Section(".interp") != nil
}

// requireLicences checks that an image has our licence, and that of each module in its programs.
func requireLicences(t *testing.T, files map[string]file, prefix string) {
	t.Helper()
	require.Contains(t, string(files[prefix+"/share/licenses/mpshare/LICENSE"].data), "Apache License")
	notices := string(files[prefix+"/share/licenses/mpshare/NOTICES"].data)
	require.Contains(t, notices, "Copyright (c) 2014 Simon Eskildsen", "logrus's licence")
	require.Contains(t, notices, "===== github.com/NVIDIA/nvidia-container-toolkit@", "the CDI hook's licence")
	for name, f := range files {
		if path.Dir(name) == prefix+"/bin" {
			info, err := buildinfo.Read(bytes.NewReader(f.data))
			require.NoError(t, err, name)
			for _, module := range info.Deps {
				module = cmp.Or(module.Replace, module)
				listed := strings.Contains(notices, module.Path+"@"+module.Version+": ")
				require.True(t, listed, "no notice for %s, in %s", module.Path, name)
			}
		}
	}
}

func TestImageHasEveryProgram(t *testing.T) {
	mains, err := filepath.Glob(harness.Path("cmd/*/main.go"))
	require.NoError(t, err)
	for _, arch := range arches() {
		files := readImage(t, "dist/mpshare-image.tar", arch)
		requireLicences(t, files, "usr/local")
		requireProgram(t, files, "usr/local/bin/mpshare-cdi-hook", arch)
		for _, main := range mains {
			if name := filepath.Base(filepath.Dir(main)); name != "mpshare-nomad" {
				// The image has no C library, and of our commands only mpsd runs outside it.
				require.Equal(t, name == "mpsd", requireProgram(t, files, "usr/local/bin/"+name, arch), name)
			}
		}
		for name, f := range files {
			require.Zero(t, f.ModTime.Unix(), name)
			require.Zero(t, f.Uid, name)
		}
	}
}

// The rules are those of Talos's pkg/machinery/extensions, which talosctl doesn't apply.
func TestExtensionImageKeepsTalosRules(t *testing.T) {
	for _, arch := range arches() {
		files := readImage(t, extensionArchive, arch)
		requireLicences(t, files, "rootfs/usr/local")
		requireProgram(t, files, "rootfs/usr/local/bin/mpshare-cdi-hook", arch)
		require.NotContains(t, files, "rootfs/usr/local/bin/nvidia-cdi-hook", "that is the toolkit extension's file")
		for name, f := range files {
			require.Zero(t, f.Mode&0o002, "%s is world-writable", name)
			if f.Typeflag == tar.TypeDir {
				require.Regexp(t, `^rootfs(/|$)`, name)
			} else {
				require.EqualValues(t, tar.TypeReg, f.Typeflag, name)
				require.Regexp(t, `^(manifest\.yaml$|rootfs/(usr/local|etc/cri/conf\.d)/)`, name)
			}
		}

		var manifest struct {
			Version  string
			Metadata struct {
				Name, Version, Author, Description string
				Compatibility                      struct{ Talos struct{ Version string } }
			}
		}
		require.NoError(t, yaml.UnmarshalStrict(files["manifest.yaml"].data, &manifest))
		require.Equal(t, "v1alpha1", manifest.Version)
		require.Equal(t, "mpshare", manifest.Metadata.Name)
		require.Regexp(t, `^[\w.+-]+$`, manifest.Metadata.Version)
		require.Equal(t, ">= v1.14.0", manifest.Metadata.Compatibility.Talos.Version, "host mode came with 1.14")

		require.Len(t, services(t, files), 2)
		for _, s := range services(t, files) {
			require.Regexp(t, `^[-_a-z0-9]+$`, s.Name)
			require.Equal(t, "host", s.RunnerMode)
			require.Equal(t, "always", s.Restart)
			require.True(t, path.IsAbs(s.Container.Entrypoint), s.Container.Entrypoint)
			requireProgram(t, files, "rootfs"+s.Container.Entrypoint, arch)
			for _, on := range s.Depends {
				require.Equal(t, "cri", on.Service, "waiting for the driver would hold up the boot of a node with no GPU")
			}
		}
	}
}
