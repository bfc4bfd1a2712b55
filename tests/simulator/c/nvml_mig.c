// MIG. Each MIG device is a GPU instance with one compute instance that fills it.
#include "nvml_sim.h"

// The slices of each profile. GPU and compute instances number them alike.
static const unsigned profile_slices[] = {1, 2, 3, 4, 7};
enum { PROFILES = sizeof profile_slices / sizeof *profile_slices };

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t d, unsigned *is) { return query(d.handle, "is-mig", "%u", is); }
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned *count) { return query(d.handle, "max-mig", "%u", count); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t d, unsigned *id) { return query(d.handle, "instance", "%u", id); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t d, unsigned *id) { return query(d.handle, "instance", "%*u %u", id); }

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *current, unsigned *pending) {
	nvmlReturn_t code = query(d.handle, "mig-mode", "%u", current);
	*pending = *current;
	return code;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned index, nvmlDevice_t *mig) {
	return find(mig, "mig\t%ld\t%u", device_of(d.handle), index);
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t mig, nvmlDevice_t *card) {
	return find(card, "query\t%ld\tparent", device_of(mig.handle));
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t d, nvmlDeviceAttributes_t *a) {
	*a = (nvmlDeviceAttributes_t){0};
	nvmlReturn_t code = query(d.handle, "attributes", "%u %u %llu", &a->gpuInstanceSliceCount, &a->multiprocessorCount, &a->memorySizeMB);
	a->computeInstanceSliceCount = a->gpuInstanceSliceCount;
	return code;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *instance) {
	nvmlDevice_t mig = {0};
	nvmlReturn_t code = nvmlDeviceGetMigDeviceHandleByIndex(d, id - 1, &mig);
	instance->handle = (void *)mig.handle;
	return code;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *instance) {
	instance->handle = (void *)gi.handle;
	return id ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gi, nvmlGpuInstanceInfo_t *info) {
	nvmlDevice_t mig = {(void *)gi.handle};
	*info = (nvmlGpuInstanceInfo_t){0};
	nvmlReturn_t code = query(gi.handle, "attributes", "%u", &info->placement.size);
	while (info->profileId < PROFILES - 1 && profile_slices[info->profileId] < info->placement.size)
		info->profileId++;
	return code ?: nvmlDeviceGetGpuInstanceId(mig, &info->id) ?: nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig, &info->device);
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t ci, nvmlComputeInstanceInfo_t *info) {
	nvmlGpuInstance_t gi = {(void *)ci.handle};
	nvmlGpuInstanceInfo_t whole;
	nvmlReturn_t code = nvmlGpuInstanceGetInfo(gi, &whole);
	*info = (nvmlComputeInstanceInfo_t){
	    .device = whole.device, .gpuInstance = gi, .profileId = whole.profileId, .placement.size = whole.placement.size,
	};
	return code;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t d, unsigned profile, nvmlGpuInstanceProfileInfo_t *info) {
	if (profile >= PROFILES)
		return NVML_ERROR_NOT_SUPPORTED;
	unsigned slices = profile_slices[profile];
	*info = (nvmlGpuInstanceProfileInfo_t){.id = profile, .sliceCount = slices, .instanceCount = 7 / slices};
	return query(d.handle, "mig-mode", "%*u");
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t gi, unsigned profile, unsigned engine,
                                                          nvmlComputeInstanceProfileInfo_t *info) {
	if (profile >= PROFILES || engine)
		return NVML_ERROR_NOT_SUPPORTED;
	*info = (nvmlComputeInstanceProfileInfo_t){.id = profile, .sliceCount = profile_slices[profile], .instanceCount = 1};
	return query(gi.handle, "attributes", "%*u %u", &info->multiprocessorCount);
}
