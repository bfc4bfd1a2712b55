package plan

import (
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
)

// Report is a plan in the form that `mpshare plan -o json` prints.
type Report struct {
	Containers []ContainerReport `json:"containers"`
}

// ContainerReport is one container that asks.
type ContainerReport struct {
	Namespace string            `json:"namespace"`
	Pod       string            `json:"pod"`
	Container string            `json:"container"`
	Granted   bool              `json:"granted"`
	GPUs      []string          `json:"gpus,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	// CeilingLoweredFrom is set if the share's memory is too small for a CUDA context at that ceiling.
	CeilingLoweredFrom int `json:"ceilingLoweredFrom,omitempty"`
	// Isolation is set if the share has an MPS server of its own.
	Isolation booking.Isolation `json:"isolation,omitempty"`
	Reason    refusal.Reason    `json:"reason,omitempty"`
	// Message is the refusal's whole line.
	Message string `json:"message,omitempty"`
}

// Report returns the plan, ready to be marshalled.
func (r Result) Report() Report {
	report := Report{Containers: make([]ContainerReport, len(r.Entries))}
	for i, entry := range r.Entries {
		c := ContainerReport{Namespace: entry.Object.Namespace, Pod: entry.Pod, Container: entry.Container, Granted: entry.Refused == nil}
		if entry.Refused != nil {
			c.Reason, c.Message = entry.Refused.Reason, entry.Refused.Error()
		}
		if entry.Share != nil {
			c.GPUs, c.Env = entry.Share.UUIDs(), map[string]string{}
			c.CeilingLoweredFrom = entry.Share.CeilingLoweredFrom
			if entry.Share.OwnServer {
				c.Isolation = booking.IsolationServer
			}
			for _, variable := range entry.Env {
				name, value, _ := strings.Cut(variable, "=")
				c.Env[name] = value
			}
		}
		report.Containers[i] = c
	}
	return report
}
