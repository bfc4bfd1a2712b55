package doctor

import (
	"fmt"
	"regexp"
	"strings"
)

// problem is one kind of thing that can be wrong. docs/troubleshooting.md has a line for each code.
type problem struct {
	code     string
	severity Result
	// says is the words by which mpsd's message is known as this problem. Empty matches any.
	says string
	// remedy is for when the message has none of its own.
	remedy string
}

const seeLog = "see mpsd's log (`journalctl -u mpsd`, or its pod's)"

var (
	configInvalid   = problem{"config-invalid", Failure, "", "correct the file; mpsd does not start with it"}
	configUnmatched = problem{"config-gpus-unmatched", Warning, "", "correct the entry; `mpshare gpus` lists the indexes and UUIDs"}

	mpsdDown    = problem{"mpsd-down", Failure, "", "run `systemctl start mpsd`, or check its pod; if it stops again, " + seeLog}
	mpsdSilent  = problem{"mpsd-not-answering", Failure, "", "check --socket, then restart mpsd; running shares are not interrupted"}
	gateMissing = problem{"gate-missing", Failure, "", "install mpshare-hook beside mpsd, or give mpsd -hook-dir"}
	privatePIDs = problem{"pid-namespace", Failure, "", "run mpsd in the host's PID namespace: hostPID: true in a pod, --pid=host in a container"}

	driverMissing  = problem{"driver-missing", Failure, "no NVIDIA driver", "install the driver, or set driverRoot"}
	programMissing = problem{"mps-program-missing", Failure, "", "install the rest of the driver"}

	devicePluginClash = problem{"device-plugin-clash", Failure, "NVIDIA's device plugin", "stop it on this node, or set `gpus` in mpshare's config to divide the GPUs"}
	otherDRADriver    = problem{"other-dra-driver", Warning, "", "stop it on this node, or set `gpus` in mpshare's config and keep its claims off those GPUs"}
	otherMPS          = problem{"other-mps-daemon", Warning, "", "stop it, or give it and mpshare (`gpus` in the config) different GPUs"}
	gpuBusy           = problem{"gpu-in-use", Warning, "other CUDA processes", "end them, or leave the GPU out of `gpus` in the config; it joins by itself once it is idle"}
	outsideMemory     = problem{"process-outside-shares", Warning, "", "that memory can't be booked; end the process, or start it with `mpshare run`"}

	gpuLost      = problem{"gpu-lost", Failure, "it does not answer", "check `dmesg`"}
	gpuXid       = problem{"gpu-xid", Failure, "critical error Xid", ""}
	gpuDrained   = problem{"gpu-drained", Warning, "", "run `mpshare drain --undo` when it should take shares again"}
	noneSelected = problem{"no-gpu-selected", Failure, "", "list its GPUs there, or write `gpus: all`"}
	useUnknown   = problem{"process-memory-unknown", Warning, "", "the watchdog can't hold shares to their memory there; try a newer driver, and run mpsd outside any sandbox"}
	modeNotSet   = problem{"compute-mode", Failure, "", "see why with `nvidia-smi -c EXCLUSIVE_PROCESS` and restart mpsd, or accept it with exclusiveMode: false"}
	cdiMissing   = problem{"cdi-spec-missing", Failure, "no CDI spec", ""}
	serverStuck  = problem{"mps-server-stuck", Failure, "has not finished starting", "check that `nvidia-smi` answers"}

	containerdDown    = problem{"containerd-down", Failure, "", "start containerd; on a host without it, stop mpshare-nri"}
	containerdOld     = problem{"containerd-version", Failure, "", ""}
	containerdUnread  = problem{"containerd-config-unreadable", Warning, "", "correct the file before containerd's next start"}
	containerdStale   = problem{"containerd-not-restarted", Failure, "", "restart containerd; running containers are not interrupted"}
	nriOff            = problem{"nri-disabled", Failure, "", ""}
	nriRejectsHooks   = problem{"nri-rejects-hooks", Failure, "", ""}
	nriImpatient      = problem{"nri-timeout-short", Warning, "", ""}
	runtimeCDIOff     = problem{"containerd-cdi-disabled", Failure, "", ""}
	pluginDown        = problem{"plugin-down", Failure, "", "run `systemctl start mpshare-nri`, or check its pod"}
	pluginUnconnected = problem{"plugin-not-connected", Failure, "", "see the plugin's log, and check its -socket and -nri-socket flags"}
)

// What mpsd says of the whole node, of a GPU that it never uses, of one that is closed, and of a pool.
var (
	driverProblems = []problem{
		driverMissing,
		{"driver-not-loaded", Failure, "kernel driver is not loaded", ""},
		{"driver-mismatch", Failure, "have different versions", ""},
		{"driver-no-gpu", Failure, "finds no GPU", ""},
		{"driver-error", Failure, "", "check that `nvidia-smi` works, and look for NVRM lines in `dmesg`"},
	}
	unusableProblems = []problem{
		{"gpu-too-old", Warning, "older than Volta", "MPS has no limits on such a GPU; leave it out of `gpus` in the config"},
		{"gpu-no-memory-figure", Warning, "no memory figure", "unified memory can't be booked; leave the GPU out of `gpus` in the config"},
		{"gpu-unusable", Warning, "", "leave it out of `gpus` in the config"},
	}
	closedProblems = []problem{gpuLost, gpuXid, devicePluginClash, gpuBusy, cdiMissing, gpuClosed}
	gpuClosed      = problem{"gpu-not-ready", Warning, "", "wait, or " + seeLog}
	poolProblems   = []problem{
		{"mps-server-silent", Failure, "logged no cause", "check `dmesg` for NVRM or security-policy lines"},
		{"mps-server-fails", Failure, "server failed to start", ""},
		serverStuck,
		{"mps-server-fault", Failure, "fatal GPU fault", "mpsd ends those clients; if the fault stays, run `mpshare drain --force`, then `mpshare drain --undo`"},
		{"mps-not-ready", Failure, "", seeLog},
	}
)

// because makes a finding with the problem's own remedy.
func (p problem) because(format string, args ...any) Finding {
	return Finding{Code: p.code, Severity: p.severity, Cause: fmt.Sprintf(format, args...), Remedy: p.remedy}
}

// told makes a finding of a message in the form "cause; remedy".
func (p problem) told(message string) Finding {
	cause, remedy := splitRemedy(message)
	f := p.because("%s", cause)
	if remedy != "" {
		f.Remedy = remedy
	}
	return f
}

// recognise returns the first of the problems that a message is about. The last must match any.
func recognise(problems []problem, message string) problem {
	ours := blankQuoted(message) // A process can be named like a fault.
	for _, p := range problems {
		if strings.Contains(ours, p.says) {
			return p
		}
	}
	return problems[len(problems)-1]
}

// splitRemedy cuts at the first semicolon that is in no quotes or brackets.
func splitRemedy(message string) (cause, remedy string) {
	depth := 0
	for i, c := range []byte(blankQuoted(message)) {
		switch {
		case c == '(':
			depth++
		case c == ')':
			depth--
		case c == ';' && depth <= 0:
			return message[:i], strings.TrimSpace(message[i+1:])
		}
	}
	return message, ""
}

var quoted = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// blankQuoted puts spaces in place of what %q wrote, which is other people's text.
func blankQuoted(message string) string {
	return quoted.ReplaceAllStringFunc(message, func(text string) string { return strings.Repeat(" ", len(text)) })
}
