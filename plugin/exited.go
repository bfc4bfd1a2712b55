package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// A containerd that has just started serves NRI before CRI.
	criAttempts = 30
	criRetry    = 2 * time.Second
	criTimeout  = time.Minute
	// criMaxMessage is kubelet's limit.
	criMaxMessage = 16 << 20
)

const ranWithoutShare = "this container asked for a share, but ran with no GPU and exited with status %d: " +
	"it was created while mpshare's NRI plugin was away; run it again, and " + waitForPlugin

// reportExited reports the containers that came and went without their share. NRI tells
// a plugin that connects of no container that has exited, so this asks CRI, and only reads.
func (h *handler) reportExited(ctx context.Context) {
	var errs service.ErrorLog
	for range criAttempts {
		err := h.findExited(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		errs.Warn(h.log, err, "can't tell whether a container ran without its share while the plugin was away")
		if !wait.Sleep(ctx, criRetry) {
			return
		}
	}
}

func (h *handler) findExited(ctx context.Context) error {
	socket, err := criSocket(h.runtimePID)
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(criMaxMessage)))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel := context.WithTimeout(ctx, criTimeout)
	defer cancel()
	runtime := cri.NewRuntimeServiceClient(conn)
	pods, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return fmt.Errorf("list the runtime's pods: %w", err)
	}
	exited := &cri.ContainerFilter{State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_EXITED}}
	containers, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: exited})
	if err != nil {
		return fmt.Errorf("list the runtime's containers: %w", err)
	}
	for _, c := range containers.GetContainers() {
		if i := slices.IndexFunc(pods.GetItems(), func(pod *cri.PodSandbox) bool { return pod.GetId() == c.GetPodSandboxId() }); i >= 0 {
			err = cmp.Or(err, h.inspectExited(ctx, runtime, pods.GetItems()[i], c))
		}
	}
	return err
}

func (h *handler) inspectExited(ctx context.Context, runtime cri.RuntimeServiceClient, pod *cri.PodSandbox, c *cri.Container) error {
	name, created := c.GetMetadata().GetName(), time.Unix(0, c.GetCreatedAt())
	annotations, thisBoot := request.Filter(pod.GetAnnotations()), created.After(startOf(proc.ID{}))
	if annotations == nil || !thisBoot || h.judge(annotations, name, time.Unix(0, pod.GetCreatedAt()), created) != missedItsGrant {
		return nil
	}
	reply, err := runtime.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.GetId(), Verbose: true})
	if status.Code(err) == codes.NotFound {
		return nil
	} else if err != nil {
		return fmt.Errorf("inspect container %s: %w", c.GetId(), err)
	}
	var info struct {
		Spec *oci.Spec `json:"runtimeSpec"`
	}
	if err := json.Unmarshal([]byte(reply.GetInfo()["info"]), &info); err != nil {
		return fmt.Errorf("read the spec of container %s: %w", c.GetId(), err)
	}
	if reply.GetStatus().GetStartedAt() != 0 && info.Spec != nil && !specHasGate(info.Spec) {
		of := pod.GetMetadata()
		holder := api.Holder{Kind: api.KindPod, ID: of.GetUid(), Namespace: of.GetNamespace(), Name: of.GetName()}
		h.reporter.add(holder, name, c.GetId(), fmt.Sprintf(ranWithoutShare, reply.GetStatus().GetExitCode()))
	}
	return nil
}

func specHasGate(spec *oci.Spec) bool {
	return spec.Hooks != nil && slices.ContainsFunc(spec.Hooks.CreateRuntime, func(hook oci.Hook) bool {
		_, ok := edits.ParseGate(hook.Args)
		return ok
	})
}

// criSocket finds the socket of the containerd with this pid, wherever its distribution has put it.
func criSocket(pid int) (string, error) {
	sockets, err := proc.SocketPaths(pid)
	if err != nil {
		return "", fmt.Errorf("list the runtime's sockets: %w", err)
	}
	for _, socket := range sockets {
		if path.Base(socket) == "containerd.sock" || slices.Contains(sockets, socket+".ttrpc") {
			return fmt.Sprintf("/proc/%d/root%s", pid, edits.CleanPath(socket)), nil
		}
	}
	return "", errors.New("the runtime has no socket like containerd's")
}
