// The commands that run kernels. Each ends by itself, and "load" comes before the others.
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "client.h"

__asm__(".pushsection .rodata\nptx: .incbin \"kernels.ptx\"\n.byte 0\n.popsection");
extern const char ptx[] __attribute__((visibility("hidden")));

enum { MAX_SPANS = 4096, WIDTH = 1024, LAYERS = 16, LAYER_THREADS = 128, MAX_BATCH = 1024, MAX_REQUESTS = 1 << 20 };

static void *spin_kernel, *layer_kernel;
static CUdeviceptr device_spans, tally, weights, activations[2];
static unsigned long long spans[MAX_SPANS][4];

static unsigned bits(float value) {
	unsigned word;
	memcpy(&word, &value, sizeof word);
	return word;
}

static int compile(void **module, char *log, size_t log_size) {
	int options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
	void *values[] = {log, (void *)log_size};
	TRY(cuModuleLoadDataEx, module, ptx, 2, options, values);
	return 0;
}

// load: compiles the kernels and makes their buffers, 72 MiB in all.
int load_kernels(const long *arguments) {
	void *module;
	char log[4096] = "";
	int code = compile(&module, log, sizeof log - 1);
	if (code) {
		fputs(log, stderr);
		return code;
	}
	TRY(cuModuleGetFunction, &spin_kernel, module, "spin");
	TRY(cuModuleGetFunction, &layer_kernel, module, "layer");
	TRY(cuMemAlloc_v2, &device_spans, sizeof spans);
	for (int i = 0; i < 2; i++)
		TRY(cuMemAlloc_v2, &activations[i], sizeof(float) * MAX_BATCH * WIDTH);
	TRY(cuMemAlloc_v2, &weights, sizeof(float) * LAYERS * WIDTH * WIDTH);
	// So each layer doubles its input, with no rounding.
	TRY(cuMemsetD32_v2, weights, bits(2.0f / WIDTH), LAYERS * WIDTH * WIDTH);
	TRY(cuCtxSynchronize);
	return 0;
}

static int launch_spin(CUdeviceptr out, unsigned blocks, unsigned threads, unsigned long long nanoseconds) {
	void *parameters[] = {&out, &nanoseconds};
	TRY(cuLaunchKernel, spin_kernel, blocks, 1, 1, threads, 1, 1, 0, NULL, parameters, NULL);
	return 0;
}

// spin LAUNCHES BLOCKS THREADS MICROSECONDS: reports where and when each block ran.
int spin(const long *arguments) {
	long launches = arguments[0], blocks = arguments[1], count = launches * blocks;
	if (launches < 1 || blocks < 1 || count > MAX_SPANS || arguments[3] < 1)
		return fail("spin", "an argument is out of range");
	TRY(cuMemsetD32_v2, device_spans, 0, sizeof spans / 4);
	for (long i = 0; i < launches; i++) {
		int code = launch_spin(device_spans + i * blocks * sizeof *spans, blocks, arguments[2], arguments[3] * 1000);
		if (code)
			return code;
	}
	TRY(cuCtxSynchronize);
	TRY(cuMemcpyDtoH_v2, spans, device_spans, count * sizeof *spans);
	for (long i = 0; i < count; i++)
		if (spans[i][2] <= spans[i][1])
			return fail("spin", "a block did not run, or the GPU's timer stands still");
	printf("\"spans\":[");
	for (long i = 0; i < count; i++)
		printf("%s{\"sm\":%llu,\"start\":%llu,\"end\":%llu,\"pause\":%llu}", i ? "," : "",
		       spans[i][0], spans[i][1], spans[i][2], spans[i][3]);
	printf("],");
	return 0;
}

// tally: gives the GPU a file in memory, in which queued kernels leave their spans. The kit can read it after the client's death.
int open_tally(const long *arguments) {
	int fd = memfd_create("tally", 0);
	void *host = fd < 0 || ftruncate(fd, sizeof spans) ? MAP_FAILED : mmap(NULL, sizeof spans, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (host == MAP_FAILED)
		return fail("tally", strerror(errno));
	TRY(cuMemHostRegister_v2, host, sizeof spans, CU_MEMHOSTREGISTER_DEVICEMAP);
	TRY(cuMemHostGetDevicePointer_v2, &tally, host, 0);
	printf("\"fd\":%d,", fd);
	return 0;
}

// queue LAUNCHES MICROSECONDS: launches kernels that each add a span to the tally, and doesn't wait for them.
int queue(const long *arguments) {
	static long queued;
	if (!tally || queued + arguments[0] > MAX_SPANS || arguments[1] < 1)
		return fail("queue", "there is no tally, or an argument is out of range");
	int code = 0;
	for (long i = 0; i < arguments[0] && !code; i++)
		code = launch_spin(tally + queued++ * sizeof *spans, 1, 32, arguments[1] * 1000);
	return code;
}

// fault: writes to an address that is not mapped.
int fault(const long *arguments) {
	int code = launch_spin(32, 1, 32, 1000);
	if (!code)
		TRY(cuCtxSynchronize);
	return code;
}

// request takes a batch through every layer, and checks the last row of the answer.
static int request(unsigned batch, float input) {
	TRY(cuMemsetD32_v2, activations[0], bits(input), batch * WIDTH);
	for (int i = 0; i < LAYERS; i++) {
		CUdeviceptr own_weights = weights + sizeof(float) * i * WIDTH * WIDTH;
		void *parameters[] = {&activations[(i + 1) % 2], &activations[i % 2], &own_weights};
		TRY(cuLaunchKernel, layer_kernel, WIDTH / LAYER_THREADS, batch, 1, LAYER_THREADS, 1, 1, 0, NULL, parameters, NULL);
	}
	float answer[WIDTH];
	TRY(cuMemcpyDtoH_v2, answer, activations[LAYERS % 2] + (batch - 1) * sizeof answer, sizeof answer);
	for (int i = 0; i < WIDTH; i++)
		if (answer[i] != input * (1 << LAYERS))
			return fail("infer", "the answer is wrong");
	return 0;
}

static long long now(void) {
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// infer BATCH MILLISECONDS: serves one request after another, and reports each one's nanoseconds.
int infer(const long *arguments) {
	static long long latencies[MAX_REQUESTS];
	if (arguments[0] < 1 || arguments[0] > MAX_BATCH)
		return fail("infer", "the batch is out of range");
	int count = 0;
	for (long long began = now(), last = began; count < MAX_REQUESTS && last - began < arguments[1] * 1000000; last += latencies[count++]) {
		int code = request(arguments[0], 1 + count % 7);
		if (code)
			return code;
		latencies[count] = now() - last;
	}
	printf("\"latencies\":[");
	for (int i = 0; i < count; i++)
		printf("%s%lld", i ? "," : "", latencies[i]);
	printf("],");
	return 0;
}
