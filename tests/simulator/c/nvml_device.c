// A device's properties and processes.
#include <stdio.h>

#include "nvml_sim.h"

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t d, unsigned *index) { return query(d.handle, "index", "%u", index); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t d, unsigned *minor) { return query(d.handle, "minor", "%u", minor); }
nvmlReturn_t nvmlDeviceGetNumGpuCores(nvmlDevice_t d, unsigned *cores) { return query(d.handle, "cores", "%u", cores); }
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t d, nvmlComputeMode_t *mode) { return query(d.handle, "mode", "%u", mode); }

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t d, nvmlComputeMode_t mode) {
	char reply[REPLY_SIZE];
	return nvml_request(reply, "set-mode\t%ld\t%u", device_of(d.handle), mode);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t d, int *major, int *minor) {
	return query(d.handle, "capability", "%d.%d", major, minor);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *rates) {
	return query(d.handle, "utilization", "%u %u", &rates->gpu, &rates->memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *m) {
	if (m->version != nvmlMemory_v2)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	return query(d.handle, "memory", "%llu %llu %llu %llu", &m->total, &m->reserved, &m->free, &m->used);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *memory) {
	nvmlMemory_v2_t m = {.version = nvmlMemory_v2};
	nvmlReturn_t code = nvmlDeviceGetMemoryInfo_v2(d, &m);
	*memory = (nvmlMemory_t){.total = m.total, .free = m.free, .used = m.used + m.reserved};
	return code;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *pci) {
	*pci = (nvmlPciInfo_t){.pciDeviceId = 0x10de};
	nvmlReturn_t code = query(d.handle, "bus", "%u", &pci->bus);
	snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus & 0xff);
	snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", pci->bus & 0xff);
	return code;
}

static nvmlReturn_t processes(nvmlDevice_t d, const char *list, unsigned *count, nvmlProcessInfo_t *infos) {
	char reply[REPLY_SIZE];
	nvmlReturn_t code = nvml_request(reply, "query\t%ld\t%s", device_of(d.handle), list);
	if (code)
		return code;
	unsigned room = infos ? *count : 0;
	nvmlProcessInfo_t p;
	*count = 0;
	for (int at = 0, read;; at += read) {
		if (sscanf(reply + at, "%u %llu %u %u%n", &p.pid, &p.usedGpuMemory, &p.gpuInstanceId, &p.computeInstanceId, &read) != 4)
			break;
		if (*count < room)
			infos[*count] = p;
		++*count;
	}
	return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *infos) {
	return processes(d, "compute-processes", count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *infos) {
	return processes(d, "mps-processes", count, infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *infos) {
	return processes(d, "graphics-processes", count, infos);
}
