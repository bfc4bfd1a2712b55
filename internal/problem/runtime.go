package problem

// The problems of containerd and the NRI plugin.
var (
	ContainerdDown         = Kind{"containerd-down", Failure, "start containerd; on a host without it, stop mpshare-nri"}
	ContainerdVersion      = Kind{"containerd-version", Failure, "upgrade it to 1.7.30 or later, or to 2.1 or later"}
	ContainerdUnreadable   = Kind{"containerd-config-unreadable", Warning, "run it to see why"}
	ContainerdNotRestarted = Kind{"containerd-not-restarted", Failure, "restart containerd; running containers are not interrupted"}
	ContainerdCDIDisabled  = Kind{"containerd-cdi-disabled", Failure, ""}
	NRIDisabled            = Kind{"nri-disabled", Failure, ""}
	NRIRejectsHooks        = Kind{"nri-rejects-hooks", Failure, ""}
	NRITimeoutShort        = Kind{"nri-timeout-short", Warning, ""}
	PluginDown             = Kind{"plugin-down", Failure, "run `systemctl start mpshare-nri`, or check its pod"}
	PluginNotConnected     = Kind{"plugin-not-connected", Failure, "see the plugin's log, and check its -socket and -nri-socket flags"}
)

// The problems of podman, Docker and Nomad.
var (
	EngineNotRegistered  = Kind{"engine-not-registered", Warning, ""}
	EngineProgramMissing = Kind{"engine-program-missing", Failure, ""}
	EngineUnreadable     = Kind{"engine-unreadable", Warning, "correct that, and run doctor again"}
	PodmanHookMisplaced  = Kind{"podman-hook-misplaced", Failure, "remove the file, and run `mpshare setup podman`"}
)
