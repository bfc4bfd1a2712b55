// The CUDA driver API after cuInit. The kernel module has all the answers.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_sim.h"

// A context is its device's number plus one, so that none is NULL.
static __thread intptr_t current;

static int number(int code, int *value) {
	if (!code)
		*value = atoi(cuda_reply);
	return code;
}

int cuDeviceGetCount(int *count) { return number(cuda_request("cuda-count"), count); }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
	return number(cuda_request("attribute\t%d\t%d", device, attribute), value);
}

int cuDeviceGet(int *device, int ordinal) {
	*device = ordinal;
	return cuda_request("describe\t%d", ordinal);
}

int cuDeviceGetName(char *name, int size, int device) {
	int code = cuda_request("describe\t%d", device);
	if (!code)
		snprintf(name, size, "%s", strrchr(cuda_reply, '\t') + 1);
	return code;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
	int code = cuda_request("describe\t%d", device);
	if (!code)
		sscanf(cuda_reply, "%*s %zu", bytes);
	return code;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
	int code = cuda_request("describe\t%d", device);
	const char *digits = cuda_reply + strlen("GPU-");
	for (int i = 0; !code && i < 16; i++, digits += 2) {
		digits += *digits == '-';
		if (sscanf(digits, "%2hhx", &uuid[i]) != 1)
			return CUDA_ERROR_UNKNOWN;
	}
	return code;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }

int cuDevicePrimaryCtxRetain(void **context, int device) {
	*context = (void *)(intptr_t)(device + 1);
	return cuda_request("retain\t%d", device);
}

int cuDevicePrimaryCtxRelease_v2(int device) { return cuda_request("release\t%d", device); }

int cuCtxSetCurrent(void *context) {
	current = (intptr_t)context;
	return cuda_request("cuda-count");
}

static int in_context(const char *verb, unsigned long long argument) {
	return current ? cuda_request("%s\t%ld\t%llu", verb, current - 1, argument) : CUDA_ERROR_INVALID_CONTEXT;
}

int cuCtxSynchronize(void) { return in_context("synchronize", 0); }
int cuMemFree_v2(unsigned long long pointer) { return in_context("free", pointer); }

int cuMemAlloc_v2(unsigned long long *pointer, size_t bytes) {
	int code = in_context("allocate", bytes);
	if (!code)
		sscanf(cuda_reply, "%llu", pointer);
	return code;
}

// It keeps no data.
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t) { return in_context("synchronize", 0); }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
	int code = in_context("memory-info", 0);
	if (!code)
		sscanf(cuda_reply, "%zu %zu", available, total);
	return code;
}

// The simulator runs no GPU code.
int cuModuleLoad(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuModuleLoadData(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuModuleLoadDataEx(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuModuleGetFunction(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuModuleUnload(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuLaunchKernel(void) { return CUDA_ERROR_NOT_SUPPORTED; }

static const char *error_name(int code) {
	switch (code) {
	case 0: return "CUDA_SUCCESS";
	case 1: return "CUDA_ERROR_INVALID_VALUE";
	case 2: return "CUDA_ERROR_OUT_OF_MEMORY";
	case 3: return "CUDA_ERROR_NOT_INITIALIZED";
	case 46: return "CUDA_ERROR_DEVICE_UNAVAILABLE";
	case 100: return "CUDA_ERROR_NO_DEVICE";
	case 101: return "CUDA_ERROR_INVALID_DEVICE";
	case 201: return "CUDA_ERROR_INVALID_CONTEXT";
	case 304: return "CUDA_ERROR_OPERATING_SYSTEM";
	case 719: return "CUDA_ERROR_LAUNCH_FAILED";
	case 801: return "CUDA_ERROR_NOT_SUPPORTED";
	case 803: return "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
	case 805: return "CUDA_ERROR_MPS_CONNECTION_FAILED";
	case 806: return "CUDA_ERROR_MPS_RPC_FAILURE";
	case 807: return "CUDA_ERROR_MPS_SERVER_NOT_READY";
	case 808: return "CUDA_ERROR_MPS_MAX_CLIENTS_REACHED";
	case 810: return "CUDA_ERROR_MPS_CLIENT_TERMINATED";
	case 999: return "CUDA_ERROR_UNKNOWN";
	default: return NULL;
	}
}

int cuGetErrorName(int code, const char **name) { return (*name = error_name(code)) ? 0 : CUDA_ERROR_INVALID_VALUE; }
