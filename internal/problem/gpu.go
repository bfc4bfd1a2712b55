package problem

// The problems of one GPU.
var (
	GPULost           = Kind{"gpu-lost", Failure, "check `dmesg`, then reset it or reboot"}
	GPUXid            = Kind{"gpu-xid", Failure, "drain the node, reset the GPU, then run `mpshare drain --undo`"}
	GPUDrained        = Kind{"gpu-drained", Warning, "run `mpshare drain --undo` when it should take shares again"}
	GPUNotReady       = Kind{"gpu-not-ready", Warning, "wait, or " + seeLog}
	GPUTooOld         = Kind{"gpu-too-old", Warning, "MPS has no limits on such a GPU; leave it out of `gpus` in the config"}
	GPUNoMemoryFigure = Kind{"gpu-no-memory-figure", Warning, "unified memory can't be booked; leave the GPU out of `gpus` in the config"}
	GPUUnusable       = Kind{"gpu-unusable", Warning, "leave it out of `gpus` in the config"}

	ComputeMode = Kind{"compute-mode", Failure,
		"see why with `nvidia-smi -c EXCLUSIVE_PROCESS`, or accept it with exclusiveMode: false"}
	ComputeModeReset = Kind{"compute-mode-reset", Warning, "find what runs `nvidia-smi -c` on this node, and stop it"}
	GPUUnmeasured    = Kind{"gpu-unmeasured", Failure,
		"its shares are not being enforced; check that `nvidia-smi` lists its processes, and " + seeLog}
	ProcessMemoryUnknown = Kind{"process-memory-unknown", Warning,
		"the watchdog can't hold shares to their memory there; try a newer driver, and run mpsd outside any sandbox"}
)

// The problems of other software that uses the same GPUs.
var (
	DevicePluginClash = Kind{"device-plugin-clash", Failure,
		"stop it here and wait 5 minutes, or set `gpus` in mpshare's config to divide the GPUs"}
	OtherDRADriver = Kind{"other-dra-driver", Warning,
		"stop it on this node, or set `gpus` in mpshare's config and keep its claims off those GPUs"}
	OtherMPSDaemon = Kind{"other-mps-daemon", Warning, "stop it, or give it and mpshare (`gpus` in the config) different GPUs"}
	GPUInUse       = Kind{"gpu-in-use", Warning, "it joins once they have ended, so end them, or leave the GPU out of `gpus` in the config"}
	OutsideProcess = Kind{"process-outside-shares", Warning, "that memory can't be booked; end the process, or start it with `mpshare run`"}
)
