package problem

const seeLog = "see mpsd's log (`journalctl -u mpsd`, or its pod's)"

// The problems of mpsd itself, and of its config.
var (
	ConfigInvalid   = Kind{"config-invalid", Failure, "correct the file, and restart mpsd"}
	ConfigUnmatched = Kind{"config-gpus-unmatched", Warning, "correct the entry; `mpshare gpus` lists the indexes and UUIDs"}
	ConfigNoRoom    = Kind{"config-no-room", Failure, "lower one of the two in the config"}
	NoGPUSelected   = Kind{"no-gpu-selected", Failure, "list its GPUs there, or write `gpus: all`"}

	MPSDDown         = Kind{"mpsd-down", Failure, "run `systemctl start mpsd`, or check its pod; if it stops again, " + seeLog}
	MPSDSilent       = Kind{"mpsd-not-answering", Failure, "check --socket, then restart mpsd; running shares are not interrupted"}
	MPSDStuck        = Kind{"mpsd-stuck", Failure, "restart mpsd; running shares are not interrupted"}
	SocketLost       = Kind{"socket-lost", Failure, "make its folder writable, or restart mpsd"}
	GateMissing      = Kind{"gate-missing", Failure, "install mpshare-hook beside mpsd, or give mpsd -hook-dir"}
	StateUnwritable  = Kind{"state-unwritable", Failure, "free some room there, or mount it writable"}
	ProcessSuspended = Kind{"process-suspended", Failure, ""}
	NodeNotReady     = Kind{"node-not-ready", Failure, "do what that says, or " + seeLog}
	PIDNamespace     = Kind{"pid-namespace", Failure,
		"run mpsd in the host's PID namespace: hostPID: true in a pod, --pid=host in a container"}
)
