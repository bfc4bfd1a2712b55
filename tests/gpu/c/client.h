// What cuda-client's files share. It declares the CUDA driver API itself, so it builds without CUDA.
#pragma once

#include <stddef.h>

typedef unsigned long long CUdeviceptr;

// Each function has its exported name. A CUdevice, CUresult or enum is an int, and a handle is a pointer.
#define DRIVER_API(F) \
	F(cuInit, unsigned flags) \
	F(cuGetErrorName, int error, const char **name) \
	F(cuDeviceGet, int *device, int ordinal) \
	F(cuDeviceGetUuid_v2, unsigned char *uuid, int device) \
	F(cuDeviceGetAttribute, int *value, int attribute, int device) \
	F(cuDevicePrimaryCtxRetain, void **context, int device) \
	F(cuDevicePrimaryCtxRelease_v2, int device) \
	F(cuCtxSetCurrent, void *context) \
	F(cuCtxSynchronize, void) \
	F(cuMemGetInfo_v2, size_t *available, size_t *total) \
	F(cuMemAlloc_v2, CUdeviceptr *pointer, size_t bytes) \
	F(cuMemFree_v2, CUdeviceptr pointer) \
	F(cuMemHostRegister_v2, void *host, size_t bytes, unsigned flags) \
	F(cuMemHostGetDevicePointer_v2, CUdeviceptr *pointer, void *host, unsigned flags) \
	F(cuMemsetD32_v2, CUdeviceptr to, unsigned value, size_t count) \
	F(cuMemcpyDtoH_v2, void *to, CUdeviceptr from, size_t bytes) \
	F(cuModuleLoadDataEx, void **module, const void *image, unsigned count, int *options, void **values) \
	F(cuModuleGetFunction, void **function, void *module, const char *name) \
	F(cuLaunchKernel, void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
	  unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra)

#define DECLARE(name, ...) extern int (*name)(__VA_ARGS__);
DRIVER_API(DECLARE)

enum {
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_NOT_FOUND = 500,
	CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
	CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,
	CU_JIT_ERROR_LOG_BUFFER = 5,
	CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
	CU_MEMHOSTREGISTER_DEVICEMAP = 2,
	// OWN_ERROR is a failure that is not the driver's.
	OWN_ERROR = -1,
};

// last_call names the step that a failure belongs to.
extern const char *last_call;

// TRY returns from its caller if the driver's function fails or is missing.
#define TRY(name, ...) \
	do { \
		last_call = #name; \
		int code_ = name ? name(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND; \
		if (code_) \
			return code_; \
	} while (0)

// fail explains an OWN_ERROR on standard error, and returns it.
int fail(const char *step, const char *cause);

// A command prints its JSON fields, each with a comma after it, and returns 0 or an error.
typedef int command(const long *arguments);
command open_driver, create_context, report_memory, allocate, fill, release, exit_plainly;
command load_kernels, spin, open_tally, queue, infer, fault;

// leave waits for queued work and gives up the context, so that the guardian has nothing to hold.
void leave(void);
