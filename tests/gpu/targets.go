package main

import (
	"fmt"
	"strings"
)

// target is a speed that mpshare aims for. Missing it fails nothing.
type target struct {
	part, claim string
	bounds      []bound
}

// bound is on the ratio of a figure's median to another's.
type bound struct {
	what                string
	pick                func(sample) float64
	load, setup         string
	baseLoad, baseSetup string
	// One of these is set.
	least, most float64
}

var targets = []target{
	{partServers, "Eight small servers get 3.5 times the throughput of time-slicing.", []bound{
		{"with no ceilings", perSecond, loadServers, setupShares, loadServers, baseline, 3.5, 0},
	}},
	{partOneJob, "Beside a job at compute 50 and low, a server's p99 is within 1.6 times its own, and the job keeps 60%.", []bound{
		{"p99", p99, loadBesideJob, setupCappedJob, loadServerAlone, setupCappedJob, 0, 1.6},
		{"the job's speed", perSecond, loadJobBeside, setupCappedJob, loadJobAlone, setupShares, 0.6, 0},
	}},
	{partThreeJobs, "In a server of its own, a p99 is within 1.1 times time-slicing's, whatever the jobs ask for.", []bound{
		{"jobs with no ceiling", p99, loadBesideJobs, setupOwn, loadBesideJobs, baseline, 0, 1.1},
		{"at 25 and low", p99, loadBesideJobs, setupOwnCapped, loadBesideJobs, baseline, 0, 1.1},
		{"in their own servers", p99, loadBesideJobs, setupOwnEach, loadBesideJobs, baseline, 0, 1.1},
	}},
}

// addTarget calls a target met only if all of its figures were measured.
func (r *report) addTarget(goal target) {
	outcome, saw := met, []string{}
	for _, b := range goal.bounds {
		own, base := r.figure(b.load, b.setup), r.figure(b.baseLoad, b.baseSetup)
		if own == nil || base == nil {
			if outcome == met {
				outcome = untested
			}
			saw = append(saw, b.what+": not measured")
			continue
		}
		value, baseValue := percentile(own.values(b.pick), 50), percentile(base.values(b.pick), 50)
		ratio := value / baseValue
		if ratio < b.least || b.most > 0 && ratio > b.most {
			outcome = missed
		}
		saw = append(saw, fmt.Sprintf("%s: %.2f against %.2f, or %.3f times", b.what, value, baseValue, ratio))
	}
	f := finding{goal.part, goal.claim, outcome, strings.Join(saw, "; ")}
	r.Targets = append(r.Targets, f)
	f.print()
}
