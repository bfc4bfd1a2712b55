// The commands for the device, its context and its memory.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "client.h"

#define DEFINE(name, ...) int (*name)(__VA_ARGS__);
DRIVER_API(DEFINE)

static int device, has_context;
static CUdeviceptr held[1024];
static size_t held_count;

// open: finds device 0, and makes no context.
int open_driver(const long *arguments) {
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library)
		return fail("dlopen", dlerror());
#define RESOLVE(name, ...) name = dlsym(library, #name);
	DRIVER_API(RESOLVE)

	unsigned char uuid[16];
	TRY(cuInit, 0);
	TRY(cuDeviceGet, &device, 0);
	TRY(cuDeviceGetUuid_v2, uuid, device);
	printf("\"uuid\":\"");
	for (int i = 0; i < 16; i++)
		printf("%s%02x", i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", uuid[i]);
	printf("\",");
	return 0;
}

// context: makes the primary context, and reports what it has.
int create_context(const long *arguments) {
	void *context;
	int sms, mps = 0;
	TRY(cuDevicePrimaryCtxRetain, &context, device);
	has_context = 1;
	TRY(cuCtxSetCurrent, context);
	TRY(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
	// Older drivers don't have this attribute.
	int untold = cuDeviceGetAttribute(&mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device);
	printf("\"sms\":%d,\"mps\":%s,", sms, !untold && mps ? "true" : "false");
	return report_memory(arguments);
}

// memory: reports free and total memory, and so proves that the context still works.
int report_memory(const long *arguments) {
	size_t available, total;
	TRY(cuCtxSynchronize);
	TRY(cuMemGetInfo_v2, &available, &total);
	printf("\"freeMiB\":%zu,\"totalMiB\":%zu,", available >> 20, total >> 20);
	return 0;
}

// alloc MIB
int allocate(const long *arguments) {
	if (held_count == sizeof held / sizeof *held)
		return fail("alloc", "too many allocations");
	TRY(cuMemAlloc_v2, &held[held_count], (size_t)arguments[0] << 20);
	held_count++;
	return 0;
}

// fill MIB: allocates all that it can, up to MIB, to within the GPU's page of 2 MiB.
int fill(const long *arguments) {
	long got = 0;
	for (long step = 16384; step >= 2;) {
		int code = got + step > arguments[0] ? CUDA_ERROR_OUT_OF_MEMORY : allocate(&step);
		if (code == CUDA_ERROR_OUT_OF_MEMORY)
			step /= 2;
		else if (code)
			return code;
		else
			got += step;
	}
	printf("\"filledMiB\":%ld,", got);
	return 0;
}

// free: gives back what alloc and fill took.
int release(const long *arguments) {
	while (held_count)
		TRY(cuMemFree_v2, held[--held_count]);
	return 0;
}

// exit: ends with status 0 and no reply, as a program does that never gives up its context.
int exit_plainly(const long *arguments) {
	if (has_context)
		cuCtxSynchronize();
	exit(0);
}

void leave(void) {
	if (has_context && cuDevicePrimaryCtxRelease_v2) {
		cuCtxSynchronize();
		cuDevicePrimaryCtxRelease_v2(device);
	}
}
