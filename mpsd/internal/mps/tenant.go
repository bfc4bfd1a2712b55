package mps

import (
	"context"
	"fmt"
	"strconv"

	"mpshare.dev/mpshare/internal/size"
)

// Tenant is the share that has a pool to itself. Its limits are set on the daemon, so they hold in a process that drops its variables.
type Tenant struct {
	// Memory has the limit of each process on each of the pool's GPUs.
	Memory  []size.MiB `json:"memoryMiB"`
	Ceiling int        `json:"ceiling"`
	// UID gets the first server.
	UID uint32 `json:"uid"`
}

// setLimits reads each limit back, as the daemon is silent about one that it can't take.
func (c control) setLimits(ctx context.Context, t Tenant) error {
	err := c.runExpecting(ctx, fmt.Sprint("set_default_active_thread_percentage ", t.Ceiling), strconv.Itoa(t.Ceiling)+".0")
	if err != nil {
		return err
	}
	for device, limit := range t.Memory {
		reply := fmt.Sprintf("%dM", int64(limit))
		if limit >= 1024 { // It keeps the exact figure, and prints it rounded down.
			reply = fmt.Sprintf("%dG", int64(limit/1024))
		}
		commands := fmt.Sprintf("set_default_device_pinned_mem_limit %d %dM\nget_default_device_pinned_mem_limit %[1]d", device, int64(limit))
		if err := c.runExpecting(ctx, commands, reply); err != nil {
			return err
		}
	}
	return nil
}

// limit gives a new daemon its tenant's limits. They reach only later servers, so one that a client has already started is ended.
func (p *Pool) limit(ctx context.Context, ctl control) error {
	if p.Tenant == nil {
		return nil
	}
	if err := ctl.setLimits(ctx, *p.Tenant); err != nil {
		return err
	}
	servers, err := ctl.servers(ctx)
	for _, server := range servers {
		if err := ctl.runExpecting(ctx, fmt.Sprintf("shutdown_server %d -f", server), ""); err != nil {
			return err
		}
	}
	return err
}
