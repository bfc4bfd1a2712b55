// The part of the CUDA driver API that is simulated, and what its files share.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "channel.h"

enum {
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_NOT_INITIALIZED = 3,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CUDA_ERROR_OPERATING_SYSTEM = 304,
	CUDA_ERROR_LAUNCH_FAILED = 719,
	CUDA_ERROR_NOT_SUPPORTED = 801,
	CUDA_ERROR_MPS_CONNECTION_FAILED = 805,
	CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
	CUDA_ERROR_UNKNOWN = 999,
	CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
	CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,
};

int cuInit(unsigned flags);
int cuGetErrorName(int code, const char **name);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(unsigned long long *pointer, size_t bytes);
int cuMemGetInfo_v2(size_t *available, size_t *total);

// cuda_reply is this thread's last reply. After a failure it is the cause, in words.
HIDDEN extern __thread char cuda_reply[REPLY_SIZE];

// cuda_open is cuInit, for a compute or a graphics program.
HIDDEN int cuda_open(bool graphics);

// cuda_request is request on the channel that cuda_open opened.
HIDDEN int cuda_request(const char *format, ...) __attribute__((format(printf, 1, 2)));
