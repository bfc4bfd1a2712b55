package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/version"
)

type verdict string

// A check is a promise of mpshare's. A fact is a belief about the driver, and refuting it fails nothing.
const (
	passed    verdict = "passed"
	failed    verdict = "FAILED"
	skipped   verdict = "not run"
	confirmed verdict = "confirmed"
	refuted   verdict = "REFUTED"
	untested  verdict = "not tested"
	met       verdict = "met"
	missed    verdict = "MISSED"
)

type finding struct {
	Name    string  `json:"name"`
	Claim   string  `json:"claim"`
	Verdict verdict `json:"verdict"`
	Saw     string  `json:"saw"`
}

func (f finding) print() {
	printLine(fmt.Sprintf("%-10s  %-22s %s [%s]", f.Verdict, f.Name, f.Claim, f.Saw))
}

// report is saved after each finding, so a run that is cut off keeps what it had.
type report struct {
	Version string    `json:"version"`
	Began   time.Time `json:"began"`
	Kernel  string    `json:"kernel,omitempty"`
	GPU     *nvmlView `json:"gpu,omitempty"`
	// Problem says why nothing was checked.
	Problem string    `json:"problem,omitempty"`
	Checks  []finding `json:"checks"`
	Facts   []finding `json:"facts,omitempty"`
	Figures []*figure `json:"figures,omitempty"`
	Targets []finding `json:"targets,omitempty"`

	// stem is the start of its files' paths.
	stem string
}

func newReport(dir, command string) (*report, error) {
	r := &report{Version: version.Version, Began: time.Now(), Checks: []finding{}, stem: filepath.Join(dir, command)}
	for _, name := range []string{"mpsd", "mps", "plain-mps"} {
		_ = os.Remove(r.logPath(name)) // An earlier run's, if there was one.
	}
	return r, errors.Join(os.MkdirAll(dir, 0o755), r.save())
}

func (r *report) logPath(name string) string { return r.stem + "-" + name + ".log" }

func (r *report) openLog(name string) (*os.File, error) {
	return os.OpenFile(r.logPath(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
}

func (r *report) save() error {
	data, err := json.MarshalIndent(r, "", "  ")
	return errors.Join(err, os.WriteFile(r.stem+".json", append(data, '\n'), 0o644))
}

func printLine(line string) { fmt.Println(text.Clean(line)) }

// judge gives no credit to a trial that had an error, whatever it concluded.
func judge(fact, held bool, err error) verdict {
	_, unanswerable := errors.AsType[notRun](err)
	switch {
	case fact && err != nil:
		return untested
	case fact && held:
		return confirmed
	case fact:
		return refuted
	case unanswerable:
		return skipped
	case err == nil && held:
		return passed
	}
	return failed
}

func (r *report) add(p probe, held bool, saw string, err error) {
	if err != nil {
		saw = err.Error()
	}
	f := finding{p.name, p.claim, judge(p.fact, held, err), saw}
	if p.fact {
		r.Facts = append(r.Facts, f)
	} else {
		r.Checks = append(r.Checks, f)
	}
	f.print()
	_ = r.save() // finish reports a failure.
}

// finish sums up, and returns the exit status.
func (r *report) finish() (int, error) {
	count := map[verdict]int{}
	for _, f := range append(r.Facts, r.Checks...) {
		count[f.Verdict]++
	}
	summary := fmt.Sprintf("Checks: %d passed, %d failed, %d not run.", count[passed], count[failed], count[skipped])
	if len(r.Facts) > 0 {
		summary += fmt.Sprintf(" Facts: %d confirmed, %d refuted, %d not tested.", count[confirmed], count[refuted], count[untested])
	}
	printLine(summary + " Report: " + r.stem + ".json")
	err := r.save()
	switch {
	case count[failed] > 0 || err != nil:
		return exitFailed, err
	case count[skipped] > 0:
		return exitIncomplete, nil
	}
	return exitPassed, nil
}
