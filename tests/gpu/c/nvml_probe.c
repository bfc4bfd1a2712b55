// nvml-probe prints as JSON what NVML says of one GPU, before mpsd has merged any of it. It changes nothing.
// Its argument is a UUID with no prefix. What NVML won't tell is left out.
// With "xid" after that, it prints "watching", and then the GPU's next Xid or "none".
// With "sample", it asks for the list of MPS clients again and again for two seconds, and prints what that cost and the most that one held.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ROOM = 1024, NVML_ERROR_FUNCTION_NOT_FOUND = 13 };

struct process {
	unsigned pid;
	unsigned long long bytes;
	unsigned gpu_instance, compute_instance;
};

struct sample {
	unsigned pid;
	unsigned long long time;
	unsigned sm, memory, encoder, decoder;
};

struct event {
	void *device;
	unsigned long long type, data;
	unsigned gpu_instance, compute_instance;
};

static void *library, *device;

// NVML calls a function by name, with the given parameter types.
#define NVML(name, types, ...) (dlsym(library, name) ? ((int(*) types)dlsym(library, name))(__VA_ARGS__) : NVML_ERROR_FUNCTION_NOT_FOUND)

// The answer is the first of at most two words.
static void print_number(const char *key, const char *function) {
	unsigned words[2];
	if (!NVML(function, (void *, unsigned *), device, words))
		printf("\"%s\":%u,", key, words[0]);
}

static void print_processes(const char *key, const char *function) {
	static struct process list[ROOM];
	unsigned count = ROOM / 2; // Some 535 drivers write longer entries.
	if (NVML(function, (void *, unsigned *, struct process *), device, &count, list))
		return;
	printf("\"%s\":[", key);
	for (unsigned i = 0; i < count; i++)
		printf("%s{\"pid\":%u,\"usedMiB\":%lld}", i ? "," : "", list[i].pid, ~list[i].bytes ? (long long)(list[i].bytes >> 20) : -1);
	printf("],");
}

static void print_working(void) {
	static struct sample list[ROOM];
	unsigned count = ROOM, printed = 0;
	if (NVML("nvmlDeviceGetProcessUtilization", (void *, struct sample *, unsigned *, unsigned long long), device, list, &count, 0))
		return;
	printf("\"working\":[");
	for (unsigned i = 0; i < count && i < ROOM; i++)
		if (list[i].sm)
			printf("%s%u", printed++ ? "," : "", list[i].pid);
	printf("],");
}

static int print_next_xid(void) {
	const unsigned long long xid_events = 8;
	const unsigned timeout_ms = 10000;
	void *set;
	struct event event;
	if (NVML("nvmlEventSetCreate", (void **), &set))
		return 1;
	if (NVML("nvmlDeviceRegisterEvents", (void *, unsigned long long, void *), device, xid_events, set))
		return 1;
	puts("watching");
	fflush(stdout);
	if (NVML("nvmlEventSetWait_v2", (void *, struct event *, unsigned), set, &event, timeout_ms))
		puts("none");
	else
		printf("%llu\n", event.data);
	return 0;
}

static long long now(clockid_t clock) {
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int print_samples(void) {
	static struct process list[ROOM];
	long long calls = 0, cpu = 0, peak = 0;
	printf("{\"latencies\":[");
	for (long long end = now(CLOCK_MONOTONIC) + 2000000000LL; now(CLOCK_MONOTONIC) < end; usleep(1000)) {
		unsigned count = ROOM / 2;
		long long cpu_before = now(CLOCK_PROCESS_CPUTIME_ID), began = now(CLOCK_MONOTONIC);
		int code = NVML("nvmlDeviceGetMPSComputeRunningProcesses_v3", (void *, unsigned *, struct process *), device, &count, list);
		long long took = now(CLOCK_MONOTONIC) - began;
		if (code) // As it may while a client comes or goes.
			continue;
		cpu += now(CLOCK_PROCESS_CPUTIME_ID) - cpu_before;
		printf("%s%lld", calls++ ? "," : "", took);
		for (unsigned i = 0; i < count; i++)
			if (~list[i].bytes && (long long)(list[i].bytes >> 20) > peak)
				peak = list[i].bytes >> 20;
	}
	if (!calls) {
		fputs("NVML gave no list of MPS clients\n", stderr);
		return 1;
	}
	printf("],\"cpuPerCall\":%lld,\"peakMiB\":%lld}\n", cpu / calls, peak);
	return 0;
}

static int find(const char *prefix, const char *digits, char *uuid, size_t size) {
	snprintf(uuid, size, "%s-%s", prefix, digits);
	return NVML("nvmlDeviceGetHandleByUUID", (const char *, void **), uuid, &device);
}

int main(int argc, char **argv) {
	if (argc < 2 || !(library = dlopen("libnvidia-ml.so.1", RTLD_LAZY))) {
		fprintf(stderr, "%s\n", argc < 2 ? "usage: nvml-probe UUID [xid|sample]" : dlerror());
		return 1;
	}
	char uuid[96], text[96];
	int code = NVML("nvmlInit_v2", (void));
	if (code || (find("GPU", argv[1], uuid, sizeof uuid) && (code = find("MIG", argv[1], uuid, sizeof uuid)))) {
		fprintf(stderr, "NVML can't open %s: error %d\n", argv[1], code);
		return 1;
	}
	if (argc > 2)
		return strcmp(argv[2], "xid") ? print_samples() : print_next_xid();
	putchar('{');
	if (!NVML("nvmlSystemGetDriverVersion", (char *, unsigned), text, sizeof text))
		printf("\"driver\":\"%s\",", text);
	if (!NVML("nvmlDeviceGetName", (void *, char *, unsigned), device, text, sizeof text))
		printf("\"model\":\"%s\",", text);
	print_number("mode", "nvmlDeviceGetComputeMode");
	print_number("cores", "nvmlDeviceGetNumGpuCores");
	print_number("busy", "nvmlDeviceGetUtilizationRates");
	print_processes("compute", "nvmlDeviceGetComputeRunningProcesses_v3");
	print_processes("mps", "nvmlDeviceGetMPSComputeRunningProcesses_v3");
	print_working();
	printf("\"uuid\":\"%s\"}\n", uuid);
	(void)NVML("nvmlShutdown", (void));
	return 0;
}
