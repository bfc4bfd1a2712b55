package canary

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stddef.h>

enum { NOT_FOUND = 500, NO_MPS = 805, MPS_ENABLED = 133 };

static void *cuda;

#define CALL(name, parameters, ...) ({ \
	int (*function) parameters = dlsym(cuda, #name); \
	function ? function(__VA_ARGS__) : NOT_FOUND; \
})

static int canary_load(void) { return (cuda = dlopen("libcuda.so.1", RTLD_NOW)) != NULL; }

// A client that finds no daemon runs outside MPS, which proves nothing. Drivers before 545 can't be asked.
static int canary_connect(void) {
	int mps = 1, code = CALL(cuInit, (unsigned), 0);
	if (!code)
		CALL(cuDeviceGetAttribute, (int *, int, int), &mps, MPS_ENABLED, 0);
	return code ?: mps ? 0 : NO_MPS;
}

// It copies and runs no kernel, which a neighbour's long kernels could keep waiting on a sound server.
static int canary_use_context(void) {
	void *context;
	unsigned long long memory, word = 0;
	int code = CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
	if (code)
		return code;
	return CALL(cuCtxSetCurrent, (void *), context)
		?: CALL(cuMemAlloc_v2, (unsigned long long *, size_t), &memory, sizeof word)
		?: CALL(cuMemcpyHtoD_v2, (unsigned long long, const void *, size_t), memory, &word, sizeof word)
		?: CALL(cuCtxSynchronize, (void));
}

static int canary_release(void) { return CALL(cuDevicePrimaryCtxRelease_v2, (int), 0); }
*/
import "C"

func loadCUDA() bool { return C.canary_load() != 0 }

func connect() int { return int(C.canary_connect()) }

func useContext() int { return int(C.canary_use_context()) }

func releaseContext() int { return int(C.canary_release()) }
