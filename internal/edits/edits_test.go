package edits

import (
	"slices"
	"testing"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/node"
)

var (
	gpus = []booking.GPU{
		{GPU: node.GPU{UUID: "GPU-a", Memory: 23034, SMs: 58}}, {GPU: node.GPU{UUID: "GPU-b", Memory: 15360}},
		{GPU: node.GPU{UUID: "MIG-c", Memory: 47488}}, {GPU: node.GPU{UUID: "MIG-d", Memory: 9984}},
	}
	halfAnL4 = booking.Share{Slices: []booking.Slice{{UUID: "GPU-a", Memory: 11453}}, Ceiling: 50}
)

func TestVariablesOfHalfAnL4(t *testing.T) {
	assert.ElementsMatch(t, []string{
		"CUDA_MPS_PIPE_DIRECTORY=/run/nvidia-mps/0", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=11453M", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50",
		"CUDA_MPS_CLIENT_PRIORITY=0", "NVIDIA_VISIBLE_DEVICES=void", "CUDA_DEVICE_ORDER=PCI_BUS_ID",
		"MPSHARE_GRANTED_GPUS=GPU-a", "MPSHARE_GRANTED_MEMORY=11453", "MPSHARE_GRANTED_FRACTION=0.474",
	}, Env(halfAnL4, gpus, false))
}

func TestVariablesOfUnlikeGPUs(t *testing.T) {
	cards := booking.Share{Slices: []booking.Slice{{UUID: "GPU-a", Memory: 11453}, {UUID: "GPU-b", Memory: 7616}}, LowPriority: true}
	assert.Subset(t, Env(cards, gpus, true), []string{
		"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=11453M,1=7616M", "MPSHARE_GRANTED_MEMORY=7616", "MPSHARE_GRANTED_FRACTION=0.462",
		"CUDA_MPS_CLIENT_PRIORITY=1", "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b",
	})
	devices := booking.Share{Slices: []booking.Slice{{UUID: "MIG-c", Memory: 23680}, {UUID: "MIG-d", Memory: 4928}}}
	assert.Subset(t, Env(devices, gpus, false), []string{"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4928M", "MPSHARE_GRANTED_FRACTION=0.092"},
		"both must hold on whichever a process picks")
}

func TestAFinalSpecMustCarryItsGrant(t *testing.T) {
	grant := cdi.ContainerEdits{Env: Env(halfAnL4, gpus, false), Mounts: Mounts(halfAnL4, []Pool{{PipeDir: "/pipe", ShmDir: "/shm"}})}
	cover := func(destination string) func(*oci.Spec) {
		return func(s *oci.Spec) { s.Mounts = append(s.Mounts, oci.Mount{Source: "/volume", Destination: destination}) }
	}
	for _, tc := range []struct {
		name   string
		change func(*oci.Spec)
		want   string
	}{
		{"whole", func(*oci.Spec) {}, ""},
		{"an earlier value loses", func(s *oci.Spec) { s.Process.Env = append([]string{envCeiling + "=99"}, s.Process.Env...) }, ""},
		{"a later value wins", func(s *oci.Spec) { s.Process.Env = append(s.Process.Env, envCeiling+"=99") }, `is "99", not "50"`},
		{"another release's fraction", func(s *oci.Spec) { s.Process.Env = append(s.Process.Env, envGrantedFraction+"=0.123") }, ""},
		{"no advice", func(s *oci.Spec) {
			s.Process.Env = UnsetEnv(slices.Clone(s.Process.Env), envGrantedGPUs, envGrantedMemory, envGrantedFraction)
		}, ""},
		{"another limit", func(s *oci.Spec) { s.Process.Env = append(s.Process.Env, envMemoryLimit+"=0=99999M") }, `not "0=11453M"`},
		{"no variables", func(s *oci.Spec) { s.Process = nil }, "CUDA_MPS_PIPE_DIRECTORY is missing"},
		{"a writable pipe directory", func(s *oci.Spec) { s.Mounts[0].Options = nil }, "/run/nvidia-mps/0"},
		{"a volume over it", cover("/var/run/"), "/run/nvidia-mps/0"},
		{"a volume over /dev/shm", cover("/dev/shm/"), "/dev/shm"},
		{"no device", func(s *oci.Spec) { s.Linux = nil }, "/dev/nvidia1 is missing"},
		{"another GPU", func(s *oci.Spec) { s.Linux.Devices[1].Path = "/dev/nvidia0" }, "/dev/nvidia0, which is not in its share"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			spec := &oci.Spec{
				Process: &oci.Process{Env: grant.Env},
				Mounts: []oci.Mount{
					{Source: "/pipe", Destination: "/run/nvidia-mps/0", Options: []string{"ro"}},
					{Source: "/shm", Destination: "/dev/shm"},
				},
				Linux: &oci.Linux{Devices: []oci.LinuxDevice{{Path: "/dev/nvidia1"}, {Path: "/dev/nvidiactl"}}},
			}
			tc.change(spec)
			if err := Describe(spec).Carries(grant, []int{1}); tc.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tc.want)
			}
		})
	}
}

func TestSignsOfAnotherPluginsGPU(t *testing.T) {
	env := func(variables ...string) oci.Spec { return oci.Spec{Process: &oci.Process{Env: variables}} }
	for name, tc := range map[string]struct {
		spec    oci.Spec
		refused bool
	}{
		"an image's default": {env("NVIDIA_VISIBLE_DEVICES=all"), false},
		"a UUID":             {env("NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=GPU-a"), true},
		"a CDI annotation":   {oci.Spec{Annotations: map[string]string{"cdi.k8s.io/x": "k8s.device-plugin.nvidia.com/gpu=GPU-a"}}, true},
		"another CDI kind":   {oci.Spec{Annotations: map[string]string{"cdi.k8s.io/x": "example.com/nic=0"}}, false},
		"a volume":           {oci.Spec{Mounts: []oci.Mount{{Destination: "/var/run/nvidia-container-devices/GPU-a"}}}, true},
	} {
		assert.Equal(t, tc.refused, Describe(&tc.spec).CanTakeGrant("app") != nil, name)
	}
}

func TestTheToolkitsMemoryLimitsAreRefused(t *testing.T) {
	check := func(env ...string) error {
		return Describe(&oci.Spec{Process: &oci.Process{Env: env}}).CanTakeGrant("app")
	}
	for _, name := range []string{"NVIDIA_GPU_MEMORY_REQUEST", "NVIDIA_GPU_MEMORY_LIMIT"} {
		require.ErrorContains(t, check(name+"=9000"), `invalid-request: container "app" asks for a share and also sets `+name+"; drop")
		require.NoError(t, check(name+"=9000", name+"="))
	}
}

func TestADescriptionHoldsNoSecret(t *testing.T) {
	assert.Empty(t, Describe(&oci.Spec{Process: &oci.Process{Env: []string{"TOKEN=secret"}}}).Env)
}

func FuzzGateKeepsAnyName(f *testing.F) {
	f.Add("--holder=x \n\"")
	f.Fuzz(func(t *testing.T, name string) {
		want := Gate{Socket: "/socket", Holder: "key", Container: name, GPUs: []string{"GPU-a", "GPU-b"}}
		got, ok := ParseGate(append(want.Hook("/hook").Args, "--from-a-later-release"))
		require.True(t, ok)
		require.Equal(t, want, got)
	})
}
