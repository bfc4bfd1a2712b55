// Package simulator describes what `gpusim status` prints. README.md says how
// to use the simulator.
package simulator

// Status is the simulated driver's state.
type Status struct {
	Driver  string   `json:"driver"`
	GPUs    []GPU    `json:"gpus"`
	Holders []Holder `json:"holders"`
	Faults  []Fault  `json:"faults"`
	// ServerFaults counts the fatal faults that servers have had.
	ServerFaults int `json:"serverFaults"`
}

// GPU is an entry of the node file.
type GPU struct {
	UUID string `json:"uuid"`
	// ComputeMode is DEFAULT, PROHIBITED or EXCLUSIVE_PROCESS.
	ComputeMode string    `json:"computeMode"`
	UsedMiB     int64     `json:"usedMiB"`
	Processes   []Process `json:"processes"`
}

// Process is a context on a GPU.
type Process struct {
	PID int `json:"pid"`
	// Type is server, mps, compute or graphics.
	Type      string `json:"type"`
	MemoryMiB int64  `json:"memoryMiB"`
	// Server is the pid of an MPS client's server.
	Server int `json:"server,omitempty"`
	// Dead means that the process has ended, and another keeps its descriptors open.
	Dead bool `json:"dead,omitempty"`
}

// Holder is a process that keeps the driver from being unloaded.
type Holder struct {
	PID     int    `json:"pid"`
	UID     int    `json:"uid"`
	Command string `json:"command"`
	// Through is nvml, or a Process's type.
	Through string `json:"through"`
}

// Fault is a staged failure. It is on every GPU unless it names one.
type Fault struct {
	Name  string `json:"name"`
	Value string `json:"value,omitempty"`
	GPU   string `json:"gpu,omitempty"`
}
