package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"mpshare.dev/mpshare/internal/api"
)

// records are the claims that kubelet has prepared. kubelet doesn't ask twice, so they are kept in a file.
type records struct {
	path   string
	claims map[string]record
}

// record is the file's format. It shares no type with mpsd's API, so that a change there can't change the file.
type record struct {
	Claim       string              `json:"claim"`
	Holder      recordHolder        `json:"holder"`
	Annotations map[string]string   `json:"annotations"`
	GPUs        map[string][]string `json:"gpus"`
	// Name is the claim's, in its holder's namespace.
	Name string `json:"name"`
}

type recordHolder struct {
	Kind      string `json:"kind"`
	ID        string `json:"id"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

func newRecord(req api.PrepareRequest, name string) record {
	h := req.Holder
	return record{req.Claim, recordHolder{string(h.Kind), h.ID, h.Namespace, h.Name}, req.Annotations, req.GPUs, name}
}

func (r record) request() api.PrepareRequest {
	holder := api.Holder{Kind: api.Kind(r.Holder.Kind), ID: r.Holder.ID, Namespace: r.Holder.Namespace, Name: r.Holder.Name}
	return api.PrepareRequest{Claim: r.Claim, Holder: holder, Annotations: r.Annotations, GPUs: r.GPUs}
}

// recordsFile's version changes only with a migration; testdata has a sample of each.
type recordsFile struct {
	Version int               `json:"version"`
	Claims  map[string]record `json:"claims"`
}

const recordsVersion = 1

func openRecords(dir string) (*records, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "prepared.json")
	var stored recordsFile
	content, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	if stored.Version > recordsVersion {
		return nil, fmt.Errorf("%s was written by a newer mpshare; upgrade again", path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the prepared claims: %w; delete %s, and then the pods that hold shares on this node", err, path)
	}
	return &records{path, stored.Claims}, nil
}

func (r *records) add(booking record) error {
	next := map[string]record{}
	maps.Copy(next, r.claims)
	next[booking.Claim] = booking
	return r.replace(next)
}

func (r *records) remove(uid string) error {
	next := maps.Clone(r.claims)
	delete(next, uid)
	return r.replace(next)
}

func (r *records) replace(claims map[string]record) error {
	content, err := json.Marshal(recordsFile{recordsVersion, claims})
	if err == nil {
		err = renameio.WriteFile(r.path, content, 0o600)
	}
	if err != nil {
		return fmt.Errorf("record the prepared claims: %w", err)
	}
	r.claims = claims
	return nil
}
