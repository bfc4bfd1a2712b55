package harness

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The node's images. Both have busybox and gpu-client, and idle until they are stopped.
const (
	WorkloadImage = "localhost/workload:test"
	// PresetImage also sets the CUDA_MPS_* variables, and NVIDIA_VISIBLE_DEVICES=all.
	PresetImage = "localhost/preset:test"
)

// Container describes a container. The zero value is "app", idling as root in WorkloadImage.
type Container struct {
	Name, Image string
	Command     []string
	// Env is NAME=VALUE pairs.
	Env         []string
	Annotations map[string]string
	UID         int64
	// Privileged needs a privileged pod.
	Privileged bool
	Mounts     []Mount
	// Devices are paths of the node's device nodes, and CDIDevices are CDI names.
	Devices, CDIDevices []string
}

// Mount is a volume.
type Mount struct {
	From, To string
	ReadOnly bool
}

// Run creates and starts a container. Another of the same name is a restart, as kubelet makes one.
func (s *Sandbox) Run(container Container) *Instance {
	s.node.t.Helper()
	instance, err := s.TryRun(container)
	require.NoError(s.node.t, err)
	return instance
}

// TryRun is Run, returning the error.
func (s *Sandbox) TryRun(container Container) (*Instance, error) {
	instance, err := s.TryCreate(container)
	if err != nil {
		return nil, err
	}
	return instance, instance.TryStart()
}

// RunEventually creates the container again until it is admitted, as kubelet does, and starts it.
func (s *Sandbox) RunEventually(container Container) (instance *Instance) {
	s.node.t.Helper()
	var last string
	s.node.Until("the container is admitted", func() bool {
		var err error
		instance, err = s.TryCreate(container)
		if err != nil && err.Error() != last {
			last = err.Error()
			s.node.t.Log(last)
		}
		return err == nil
	})
	instance.Start()
	return instance
}

// Create creates a container without starting it. This is the step at which shares are booked.
func (s *Sandbox) Create(container Container) *Instance {
	s.node.t.Helper()
	instance, err := s.TryCreate(container)
	require.NoError(s.node.t, err)
	return instance
}

// TryCreate is Create, returning the error.
func (s *Sandbox) TryCreate(container Container) (*Instance, error) {
	config := s.containerConfig(container)
	reply, err := s.node.CRI.CreateContainer(s.node.Context(),
		&cri.CreateContainerRequest{PodSandboxId: s.ID, SandboxConfig: s.config, Config: config})
	if err != nil {
		return nil, err
	}
	return &Instance{ID: reply.ContainerId, Pod: s, node: s.node, log: filepath.Join(s.config.LogDirectory, config.LogPath)}, nil
}

func (s *Sandbox) containerConfig(c Container) *cri.ContainerConfig {
	name := cmp.Or(c.Name, "app")
	attempt := s.nextAttempt(name)
	namespaces := s.namespaces()
	config := &cri.ContainerConfig{
		Metadata:    &cri.ContainerMetadata{Name: name, Attempt: attempt},
		Image:       &cri.ImageSpec{Image: cmp.Or(c.Image, WorkloadImage)},
		Command:     c.Command,
		Labels:      s.labels(),
		Annotations: c.Annotations,
		LogPath:     fmt.Sprintf("%x-%d.log", name, attempt),
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			Privileged: c.Privileged, RunAsUser: &cri.Int64Value{Value: c.UID}, NamespaceOptions: namespaces,
		}},
	}
	config.Labels["io.kubernetes.container.name"] = name
	for _, pair := range c.Env {
		key, value, _ := strings.Cut(pair, "=")
		config.Envs = append(config.Envs, &cri.KeyValue{Key: key, Value: []byte(value)})
	}
	for _, m := range c.Mounts {
		config.Mounts = append(config.Mounts, &cri.Mount{
			HostPath: m.From, ContainerPath: m.To, Readonly: m.ReadOnly,
			UidMappings: namespaces.GetUsernsOptions().GetUids(), GidMappings: namespaces.GetUsernsOptions().GetGids(),
		})
	}
	for _, path := range c.Devices {
		config.Devices = append(config.Devices, &cri.Device{HostPath: path, ContainerPath: path, Permissions: "rw"})
	}
	for _, device := range c.CDIDevices {
		config.CDIDevices = append(config.CDIDevices, &cri.CDIDevice{Name: device})
	}
	return config
}
