package main

import (
	"context"
	"reflect"
	"regexp"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/plugins/base"
	"github.com/hashicorp/nomad/plugins/device"
	"github.com/hashicorp/nomad/plugins/shared/hclspec"
)

// pollInterval is for the wrapper's records, which can change while mpsd's status doesn't.
const pollInterval = time.Second

// plugin is a device.DevicePlugin.
type plugin struct {
	node *node
	log  hclog.Logger
}

func (*plugin) PluginInfo() (*base.PluginInfoResponse, error) {
	return &base.PluginInfoResponse{
		Type: base.PluginTypeDevice, Name: "mpshare-nomad",
		PluginApiVersions: []string{device.ApiVersion010}, PluginVersion: numbered(version),
	}, nil
}

// numbered gives an untagged build a number, as Nomad loads no plugin without one.
func numbered(version string) string {
	if number := regexp.MustCompile(`^v?\d+\.\d+\.\d+`).FindString(version); number != "" {
		return number
	}
	return "v0.0.0"
}

// ConfigSchema is empty: the settings are mpsd's.
func (*plugin) ConfigSchema() (*hclspec.Spec, error) {
	return hclspec.NewObject(map[string]*hclspec.Spec{}), nil
}

func (*plugin) SetConfig(*base.Config) error { return nil }

// Fingerprint sends the devices at once, as the agent waits for that, and then whenever they change.
// It never sends an error, after which Nomad wouldn't ask again.
func (p *plugin) Fingerprint(ctx context.Context) (<-chan *device.FingerprintResponse, error) {
	out := make(chan *device.FingerprintResponse)
	readings := make(chan reading)
	go p.node.watch(ctx, readings)
	go func() {
		defer close(out)
		var gpus []gpu
		var poll <-chan time.Time // Nothing is sent before the first reading.
		var sent *device.FingerprintResponse
		for {
			select {
			case r := <-readings:
				gpus = p.update(gpus, r)
			case <-poll:
			case <-ctx.Done():
				return
			}
			poll = time.After(pollInterval)
			if next := device.NewFingerprint(groups(gpus, p.node.devicesInUse())...); !reflect.DeepEqual(next, sent) {
				select {
				case out <- next:
					sent = next
				case <-ctx.Done():
				}
			}
		}
	}()
	return out, nil
}

// update returns a reading's GPUs, or else those that were known, as not ready.
func (p *plugin) update(known []gpu, r reading) []gpu {
	if r.err == nil {
		return r.gpus
	}
	for i := range known {
		if known[i].Ready {
			p.log.Warn("withdrawing a GPU", "uuid", known[i].UUID, "error", r.err)
		}
		known[i].Ready, known[i].Problem = false, "mpsd is not ready; run `mpshare doctor` on the node"
	}
	return known
}

func (*plugin) Reserve(ids []string) (*device.ContainerReservation, error) {
	env, err := requestFor(ids)
	return &device.ContainerReservation{Envs: env}, err
}

// Stats sends none: use is measured for a share, in `mpshare status`, and not for one GiB of it.
func (*plugin) Stats(context.Context, time.Duration) (<-chan *device.StatsResponse, error) {
	out := make(chan *device.StatsResponse)
	close(out)
	return out, nil
}
