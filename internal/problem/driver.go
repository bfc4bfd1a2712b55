package problem

// The problems of the driver, and of the CDI specs that give it to containers.
var (
	DriverMissing   = Kind{"driver-missing", Failure, "install the driver, or set driverRoot"}
	DriverNotLoaded = Kind{"driver-not-loaded", Failure, "load it, or check that the node has a GPU"}
	DriverMismatch  = Kind{"driver-mismatch", Failure, "reload the driver or reboot"}
	DriverNoGPU     = Kind{"driver-no-gpu", Failure, "a card in MIG mode needs MIG devices"}
	DriverHung      = Kind{"driver-hung", Failure,
		"no share is being measured or enforced; look for NVRM lines in `dmesg`, and reboot if it lasts"}
	DriverError = Kind{"driver-error", Failure, "check that `nvidia-smi` works, and look for NVRM lines in `dmesg`"}

	CDISpecMissing = Kind{"cdi-spec-missing", Failure, "restore what is missing; `nvidia-smi` makes the device nodes again"}
	CDISpecStale   = Kind{"cdi-spec-stale", Warning, ""}
)

// The problems of MPS.
var (
	MPSProgramMissing = Kind{"mps-program-missing", Failure,
		"install the driver's MPS package (nvidia-cuda-mps on Debian, nvidia-compute-utils on Ubuntu)"}
	MPSServerFails  = Kind{"mps-server-fails", Failure, ""}
	MPSServerSilent = Kind{"mps-server-silent", Failure, "check `dmesg` for NVRM or security-policy lines"}
	MPSServerStuck  = Kind{"mps-server-stuck", Failure, "check that `nvidia-smi` answers"}
	MPSServerFault  = Kind{"mps-server-fault", Failure,
		"mpsd ends those clients; if the fault stays, run `mpshare drain --force`, then `mpshare drain --undo`"}
	MPSServerWedged = Kind{"mps-server-wedged", Failure,
		"mpsd ends its clients and replaces it; if it happens again, look for Xids in `dmesg`"}
	SharedShmFull = Kind{"shared-shm-full", Failure,
		"remove files there, or stop the pods that own them; driver 580 needs no shared /dev/shm"}
	MPSNotReady = Kind{"mps-not-ready", Failure, seeLog}
)

// The problems that let one client's death harm others.
var (
	GuardianUnsupported = Kind{"guardian-unsupported", Warning,
		"a client that dies in mid-kernel can fault its neighbours; use Linux 5.6 or later, or accept it with guardianHold: 0s"}
	GuardianDown = Kind{"guardian-down", Warning, "a client that dies in mid-kernel can fault its neighbours; " + seeLog}
	FaultSpread  = Kind{"fault-spread", Warning, "give that share `mpshare.dev/isolation: server`, so that its faults reach no other"}
)
