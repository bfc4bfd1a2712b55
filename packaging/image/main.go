// Command image packs files into a multi-architecture image with no base, and writes it as an
// OCI layout archive. The same files always give the same bytes.
//
//	image -o FILE -name NAME -version VERSION -arches 'amd64 arm64' TARGET=SOURCE...
//
// ARCH in a SOURCE stands for each architecture.
package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/google/renameio/v2"
)

type recipe struct {
	name, version, command string
	arches                 []string
	// files has the source of each path in the image.
	files map[string]string
}

func main() {
	log.SetFlags(0)
	r := recipe{files: map[string]string{}}
	output := flag.String("o", "", "the archive to write")
	arches := flag.String("arches", "", "the architectures, with spaces between")
	flag.StringVar(&r.name, "name", "", "the image's name")
	flag.StringVar(&r.version, "version", "", "its version, which is also its tag")
	flag.StringVar(&r.command, "command", "", "what it runs by default")
	flag.Parse()
	r.arches = strings.Fields(*arches)
	for _, arg := range flag.Args() {
		target, source, _ := strings.Cut(arg, "=")
		r.files[target] = source
	}
	if err := r.write(*output); err != nil {
		log.Fatalf("image: %s: %v", *output, err)
	}
}

func (r recipe) write(output string) error {
	if len(r.arches) == 0 {
		return errors.New("no architecture is given")
	}
	index := v1.ImageIndex(empty.Index)
	for _, arch := range r.arches {
		image, err := r.image(arch)
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	tag := strings.ReplaceAll(r.version, "+", "_")
	// Tools take an archive without further ado only if it has one entry, so the index is nested.
	top := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: index, Descriptor: v1.Descriptor{Annotations: map[string]string{
		"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": "localhost/" + r.name + ":" + tag,
	}}})
	if _, err := layout.Write(dir, top); err != nil {
		return err
	}
	files := map[string]string{}
	blobs, _ := fs.Glob(os.DirFS(dir), "blobs/*/*") // The pattern is well formed.
	for _, name := range append(blobs, "index.json", "oci-layout") {
		files[name] = path.Join(dir, name)
	}
	archive, err := pack(files)
	if err != nil {
		return err
	}
	return renameio.WriteFile(output, archive, 0o644, renameio.WithTempDir(path.Dir(output)))
}

func (r recipe) image(arch string) (v1.Image, error) {
	files := map[string]string{}
	for target, source := range r.files {
		files[target] = strings.ReplaceAll(source, "ARCH", arch)
	}
	content, err := pack(files)
	if err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil },
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Cmd: strings.Fields(r.command), Env: []string{"PATH=/usr/local/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.title": r.name, "org.opencontainers.image.version": r.version,
				"org.opencontainers.image.licenses": "Apache-2.0",
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

// pack makes a tar archive that has nothing of this machine: no times, owners or umask.
func pack(files map[string]string) ([]byte, error) {
	entries := maps.Clone(files)
	for name := range files {
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			entries[dir+"/"] = ""
		}
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		header := tar.Header{Name: name, Mode: 0o755}
		var data []byte
		if !strings.HasSuffix(name, "/") {
			var err error
			data, err = os.ReadFile(entries[name])
			if err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
			header.Size = int64(len(data))
			if !bytes.HasPrefix(data, []byte("\x7fELF")) {
				header.Mode = 0o644
			}
		}
		if err := w.WriteHeader(&header); err != nil {
			return nil, err
		}
		if _, err := w.Write(data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}
