package api

import (
	"strconv"

	"mpshare.dev/mpshare/internal/problem"
)

// Finding is a problem with the part of the node that has it.
type Finding struct {
	*problem.Problem
	// GPU is a GPU's index, and Pool a pool's name. Both are empty for the node as a whole.
	GPU, Pool string
}

// Line says what has the problem, its cause and its remedy.
func (f Finding) Line() string {
	switch {
	case f.GPU != "":
		return f.About("GPU " + f.GPU).Error()
	case f.Pool != "":
		return f.About("pool " + f.Pool).Error()
	}
	return f.Error()
}

// AllFindings lists every problem that mpsd has found. `mpshare status`, /readyz and the metrics all show this list.
func (s Status) AllFindings() (all []Finding) {
	if s.Fault != nil {
		all = append(all, Finding{Problem: s.Fault})
	}
	for _, p := range s.Findings {
		all = append(all, Finding{Problem: p})
	}
	for _, pool := range s.Pools {
		if pool.Fault != nil {
			all = append(all, Finding{Problem: pool.Fault, Pool: pool.Name})
		}
	}
	all = append(all, s.OwnServerFindings()...)
	for _, gpu := range s.GPUs {
		for _, p := range gpu.Findings {
			all = append(all, Finding{Problem: p, GPU: strconv.Itoa(gpu.Index)})
		}
	}
	return all
}

// OwnServerFindings lists the problems of the shares' own servers. Each is a warning, as the node still gives shares.
func (s Status) OwnServerFindings() (all []Finding) {
	for _, share := range s.Shares {
		for _, server := range share.Servers {
			if server.Fault != nil {
				own := server.Fault.About("the server of " + share.Holder().String())
				own.Severity = problem.Warning
				all = append(all, Finding{Problem: own, Pool: server.Name})
			}
		}
	}
	return all
}
