package hook

import (
	"context"
	"io"
	"path/filepath"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"mpshare.dev/mpshare/hook/internal/early"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
)

// gate returns nil once the container, whose OCI state is on stdin, may start.
func gate(ctx context.Context, h host, target edits.Gate, stdin io.Reader) error {
	const theState = "the container's state"
	data, err := read(stdin, theState)
	if err != nil {
		return err
	}
	state, err := decode[oci.State](data, theState)
	if err != nil {
		return err
	}
	if data, err = readFile(filepath.Join(state.Bundle, early.SpecFile), theSpec); err != nil {
		return err
	}
	spec, err := decode[oci.Spec](data, theSpec)
	if err != nil {
		return err
	}
	err = api.NewClient(target.Socket).AdmitWithRetry(ctx, api.AdmitRequest{
		Holder:    target.Holder,
		Container: api.Container{ID: state.ID, Name: target.Container, PID: state.Pid, GPUs: target.GPUs, Spec: edits.Describe(&spec)},
	})
	if err != nil && holderOf(state.ID).Key() == target.Holder {
		h.socket = target.Socket
		h.release(state.ID) // crun runs no poststop hook after a failed one.
	}
	return err
}
