// cuInit: finding MPS, the device nodes and the kernel module.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "cuda_sim.h"

__thread char cuda_reply[REPLY_SIZE];

static struct channel kernel = CHANNEL_CLOSED;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int open_result = CUDA_ERROR_NOT_INITIALIZED;

static int fail(int code, const char *cause) {
	strcpy(cuda_reply, cause);
	return code;
}

static const char *variable(const char *name, const char *fallback) { return getenv(name) ?: fallback; }

// can_open takes ENXIO for success: no driver serves these nodes, but Linux
// checks permissions and cgroup rules before it finds that out.
static bool can_open(const char *path, struct stat *info) {
	if (stat(path, info) < 0 || !S_ISCHR(info->st_mode))
		return false;
	int fd = open(path, (info->st_mode & S_IWOTH ? O_RDWR : O_RDONLY) | O_CLOEXEC);
	if (fd >= 0)
		close(fd);
	return fd >= 0 || errno == ENXIO;
}

// list_nodes appends MAJOR:MINOR for each of NVIDIA's nodes in a folder that opens.
static void list_nodes(const char *folder, char *list, size_t size) {
	DIR *entries = opendir(folder);
	if (!entries)
		return;
	for (struct dirent *entry; (entry = readdir(entries));) {
		char path[PATH_MAX];
		struct stat info;
		snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
		if (!strncmp(entry->d_name, "nvidia", 6) && can_open(path, &info))
			snprintf(list + strlen(list), size - strlen(list), "%u:%u ", major(info.st_rdev), minor(info.st_rdev));
	}
	closedir(entries);
}

static bool proc_is_ours(void) {
	char self[32] = "";
	return readlink("/proc/self", self, sizeof self - 1) > 0 && atoi(self) == getpid();
}

// join_mps waits for a server, and returns the ticket that admits this process to it.
static int join_mps(struct channel *daemon, char *ticket) {
	int branch;
	if (request(daemon, cuda_reply, "hello") || sscanf(cuda_reply, "gpusim %d", &branch) != 1)
		return fail(CUDA_ERROR_MPS_CONNECTION_FAILED, "the MPS control daemon is gone, or is not the simulator's");
	if (branch >= 550 && !proc_is_ours())
		return fail(CUDA_ERROR_OPERATING_SYSTEM, "/proc is not this PID namespace's");
	int code = request(daemon, cuda_reply, "client");
	if (code)
		return code == CHANNEL_BROKEN ? fail(CUDA_ERROR_MPS_CONNECTION_FAILED, "the MPS control daemon has gone") : code;
	char shm[256];
	sscanf(cuda_reply, "%255s %[^\t]", shm, ticket);
	if (strcmp(shm, "-") && access(shm, R_OK | W_OK) < 0)
		return fail(CUDA_ERROR_MPS_CONNECTION_FAILED, "the MPS server's shared memory is not in this /dev/shm");
	return 0;
}

// daemon is the socket to MPS, or -1. With that of /dev/nvidia-uvm, it stays open for as long as the client lives.
static int attach(bool graphics, const char *ticket, int daemon) {
	char nodes[4096] = "";
	int uvm = open("/dev/nvidia-uvm", O_PATH | O_CLOEXEC);
	list_nodes("/dev", nodes, sizeof nodes);
	list_nodes("/dev/nvidia-caps", nodes, sizeof nodes);
	kernel.fd = dial_kernel();
	int code = request(&kernel, cuda_reply, "cuda-init\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d %d",
	                   graphics ? "graphics" : "compute", ticket, nodes,
	                   variable("CUDA_VISIBLE_DEVICES", "*"), variable("CUDA_DEVICE_ORDER", ""),
	                   variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", ""), variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), uvm, daemon);
	if (code) {
		close(kernel.fd);
		close(uvm);
	}
	return code == CHANNEL_BROKEN ? fail(CUDA_ERROR_NO_DEVICE, "there is no driver here") : code;
}

static int open_once(bool graphics) {
	char control[PATH_MAX], ticket[REPLY_SIZE] = "";
	snprintf(control, sizeof control, "%s/control", variable("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"));
	struct channel daemon = CHANNEL_CLOSED;
	if (graphics || (daemon.fd = dial(control, SOCK_SEQPACKET)) < 0)
		return attach(graphics, ticket, -1);
	// The daemon keeps the server for us until we hang up.
	int code = join_mps(&daemon, ticket) ?: attach(graphics, ticket, daemon.fd);
	shutdown(daemon.fd, SHUT_WR);
	return code;
}

int cuda_open(bool graphics) {
	pthread_mutex_lock(&opening);
	if (open_result == CUDA_ERROR_NOT_INITIALIZED)
		open_result = open_once(graphics);
	pthread_mutex_unlock(&opening);
	return open_result;
}

int cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : cuda_open(false); }

int cuda_request(const char *format, ...) {
	if (open_result)
		return CUDA_ERROR_NOT_INITIALIZED;
	va_list args;
	va_start(args, format);
	int code = vrequest(&kernel, cuda_reply, format, args);
	va_end(args);
	return code == CHANNEL_BROKEN ? fail(CUDA_ERROR_UNKNOWN, "the driver was unloaded") : code;
}

// It alone works before cuInit.
int cuDriverGetVersion(int *version) {
	struct channel brief = CHANNEL_CLOSED;
	brief.fd = dial_kernel();
	*version = request(&brief, cuda_reply, "cuda-version") ? 0 : atoi(cuda_reply);
	close(brief.fd);
	return 0;
}
