// NVML's life cycle and handles. The kernel module has all the answers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml_sim.h"

static struct channel kernel = CHANNEL_CLOSED;
static pthread_mutex_t life = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int inits;

// BLOCKED is the kernel module's answer while the fault nvml-hangs is staged.
enum { BLOCKED = 1000, BLOCKED_POLL_US = 50000 };

// Handles are real addresses: Go's runtime rejects small integers as pointers.
static long handles[4096];

void *handle_of(unsigned device) { return &handles[device]; }
long device_of(const void *handle) { return (const long *)handle - handles; }

HIDDEN int unsimulated(const char *function) {
	fprintf(stderr, "gpusim: %s is not simulated\n", function);
	return NVML_ERROR_NOT_SUPPORTED;
}

static nvmlReturn_t nvml_vrequest(char *reply, const char *format, va_list args) {
	if (!inits)
		return NVML_ERROR_UNINITIALIZED;
	int code;
	// It waits without the channel's lock, so that calls for other GPUs go on.
	do {
		va_list again;
		va_copy(again, args);
		code = vrequest(&kernel, reply, format, again);
		va_end(again);
		if (code == BLOCKED)
			usleep(BLOCKED_POLL_US);
	} while (code == BLOCKED);
	return code == CHANNEL_BROKEN ? NVML_ERROR_DRIVER_NOT_LOADED : code;
}

nvmlReturn_t nvml_request(char *reply, const char *format, ...) {
	va_list args;
	va_start(args, format);
	nvmlReturn_t code = nvml_vrequest(reply, format, args);
	va_end(args);
	return code;
}

nvmlReturn_t query(const void *handle, const char *property, const char *format, ...) {
	char reply[REPLY_SIZE];
	nvmlReturn_t code = nvml_request(reply, "query\t%ld\t%s", device_of(handle), property);
	if (code)
		return code;
	va_list args;
	va_start(args, format);
	vsscanf(reply, format, args);
	va_end(args);
	return NVML_SUCCESS;
}

nvmlReturn_t find(nvmlDevice_t *device, const char *format, ...) {
	char reply[REPLY_SIZE];
	va_list args;
	va_start(args, format);
	nvmlReturn_t code = nvml_vrequest(reply, format, args);
	va_end(args);
	if (!code)
		device->handle = handle_of(atoi(reply));
	return code;
}

static void close_if_unused(void) {
	if (inits)
		return;
	close(kernel.fd);
	kernel.fd = -1;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
	(void)flags;
	char reply[REPLY_SIZE];
	pthread_mutex_lock(&life);
	if (!inits)
		kernel.fd = dial_kernel();
	int code = request(&kernel, reply, "nvml-init");
	inits += !code;
	close_if_unused();
	pthread_mutex_unlock(&life);
	return code == CHANNEL_BROKEN ? NVML_ERROR_DRIVER_NOT_LOADED : code;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
	pthread_mutex_lock(&life);
	nvmlReturn_t code = inits ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
	inits -= !code;
	close_if_unused();
	pthread_mutex_unlock(&life);
	return code;
}

const char *nvmlErrorString(nvmlReturn_t code) {
	switch (code) {
	case NVML_SUCCESS: return "Success";
	case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
	case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
	case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
	case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
	case NVML_ERROR_NOT_FOUND: return "Not Found";
	case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
	case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
	case NVML_ERROR_TIMEOUT: return "Timeout";
	case NVML_ERROR_LIBRARY_NOT_FOUND: return "NVML Shared Library Not Found";
	case NVML_ERROR_FUNCTION_NOT_FOUND: return "Function Not Found";
	case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
	case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
	default: return "Unknown Error";
	}
}

static nvmlReturn_t copy_reply(nvmlReturn_t code, const char *reply, char *text, unsigned size) {
	if (code)
		return code;
	if (strlen(reply) >= size)
		return NVML_ERROR_INSUFFICIENT_SIZE;
	strcpy(text, reply);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
	char reply[REPLY_SIZE];
	return copy_reply(nvml_request(reply, "version"), reply, version, size);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
	char reply[REPLY_SIZE];
	return copy_reply(query(device.handle, "uuid", "%[^\t]", reply), reply, uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
	char reply[REPLY_SIZE];
	return copy_reply(query(device.handle, "name", "%[^\t]", reply), reply, name, size);
}

static nvmlReturn_t number(const char *verb, int *value) {
	char reply[REPLY_SIZE];
	nvmlReturn_t code = nvml_request(reply, "%s", verb);
	if (!code)
		*value = atoi(reply);
	return code;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { return number("cuda-version", version); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { return number("cuda-version", version); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return number("count", (int *)count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) { return find(device, "by-index\t%u", index); }
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) { return find(device, "by-uuid\t%s", uuid); }
