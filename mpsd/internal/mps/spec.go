// Package mps runs NVIDIA's MPS daemons: it starts or adopts one for each pool,
// keeps a server running in it, and replaces what dies or hangs. The daemons
// outlive mpsd. Which GPUs make a pool, and which clients to end, is left to others.
package mps

import (
	"path/filepath"
	"strings"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/edits"
)

// These variables carry a Spec in its daemon's environment, where the next mpsd reads it.
const (
	envDir       = driver.PoolVariable
	envMultiUser = "MPSHARE_POOL_MULTI_USER"
	envSharedShm = "MPSHARE_POOL_SHARED_SHM"
	envTenant    = "MPSHARE_POOL_TENANT"
	envGPUs      = "CUDA_VISIBLE_DEVICES"
)

// Spec is what a pool is to be.
type Spec struct {
	// Dir holds the pool's files, and its last element is the pool's name.
	Dir       string
	GPUs      []string
	MultiUser bool
	SharedShm bool
	// Tenant is set if the pool serves one share alone.
	Tenant *Tenant
}

// Name is the pool's name.
func (s Spec) Name() string { return filepath.Base(s.Dir) }

// LogPath is the log of both the daemon and its servers.
func (s Spec) LogPath() string { return filepath.Join(logDirIn(filepath.Dir(s.Dir)), s.Name()+".log") }

// Mounts says what a client's container must mount.
func (s Spec) Mounts() edits.Pool {
	if !s.SharedShm {
		return edits.Pool{PipeDir: s.pipeDir()}
	}
	return edits.Pool{PipeDir: s.pipeDir(), ShmDir: s.shmDir()}
}

func (s Spec) pipeDir() string    { return filepath.Join(s.Dir, "pipe") }
func (s Spec) privateDir() string { return filepath.Join(s.Dir, "own") }
func (s Spec) libraryDir() string { return filepath.Join(s.Dir, "lib") }

// shmDir is common to all pools, as a container with several MIG devices has only one /dev/shm.
func (s Spec) shmDir() string { return ShmDir(filepath.Dir(s.Dir)) }

func logDirIn(poolsDir string) string { return filepath.Join(filepath.Dir(poolsDir), "logs") }

// ShmDir is where the node has the shared /dev/shm.
func ShmDir(poolsDir string) string { return filepath.Join(filepath.Dir(poolsDir), "shm") }

// environment is complete in itself: without PATH the daemon can't find its server, and logs nothing.
func (s Spec) environment(programDirs ...string) []string {
	return []string{
		"PATH=" + strings.Join(programDirs, ":") + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"LD_LIBRARY_PATH=" + s.libraryDir(),
		"HOME=" + s.privateDir(),
		"CUDA_DEVICE_ORDER=PCI_BUS_ID",
		"CUDA_MPS_LOG_DIRECTORY=" + s.privateDir(),
		envGPUs + "=" + strings.Join(s.GPUs, ","),
	}
}
