// Package problem declares each thing that can be wrong with a node once, with a stable code, a severity
// and a remedy. Whoever finds a problem returns it as an error; mpsd's status and doctor pass it on, and
// tell one from another by its code, never by its words. docs/troubleshooting.md has a row for each code.
package problem

import (
	"errors"
	"fmt"
)

// Severity says whether a node that has a problem still gives shares.
type Severity string

// A node with warnings still gives shares.
const (
	Warning Severity = "warning"
	Failure Severity = "failure"
)

// Kind is the declaration of a problem.
type Kind struct {
	Code     string
	Severity Severity
	// Remedy is empty if it always depends on the case.
	Remedy string
}

// Problem is one case of a Kind.
type Problem struct {
	Code     string   `json:"code"`
	Severity Severity `json:"severity"`
	Cause    string   `json:"cause"`
	Remedy   string   `json:"remedy"`
}

// New returns a case of this kind. Quote other people's text with %q, so that the cause stays one line.
func (k Kind) New(format string, args ...any) *Problem {
	return &Problem{Code: k.Code, Severity: k.Severity, Cause: fmt.Sprintf(format, args...), Remedy: k.Remedy}
}

// From returns the problem in err. Any other error becomes a case of the fallback kind.
func From(err error, fallback Kind) *Problem {
	if p, ok := errors.AsType[*Problem](err); ok {
		return p
	}
	return fallback.New("%v", err)
}

// WithRemedy returns a copy that has a remedy for this very case.
func (p Problem) WithRemedy(format string, args ...any) *Problem {
	p.Remedy = fmt.Sprintf(format, args...)
	return &p
}

// About returns a copy whose cause names what has the problem, such as a GPU.
func (p Problem) About(subject string) *Problem {
	p.Cause = subject + ": " + p.Cause
	return &p
}

// Error returns the cause and the remedy, as a refusal gives them.
func (p *Problem) Error() string { return p.Cause + "; " + p.Remedy }

// Of reports whether the problem is a case of this kind. A nil problem is of no kind.
func (p *Problem) Of(kind Kind) bool { return p != nil && p.Code == kind.Code }
