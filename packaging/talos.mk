# The Talos system extension: an image with a manifest and a rootfs/. It follows image.mk.

TALOS_SOURCE := configs/talos/extension
TALOS_PROGRAMS := mpsd mpshare-nri mpshare-hook mpshare-cdi-hook mpshare
TALOS_FILES := $(patsubst $(TALOS_SOURCE)/%,%,$(shell find $(TALOS_SOURCE)/rootfs -type f))

.PHONY: talos-extension

talos-extension: bin/pack-image $(call image_builds,$(TALOS_PROGRAMS)) ## Build the Talos extension, dist/mpshare-talos-extension.tar
	@mkdir -p dist/.stage && sed 's|@VERSION@|$(VERSION)|' $(TALOS_SOURCE)/manifest.yaml >dist/.stage/talos-manifest.yaml
	@$(call write_notices,talos,$(TALOS_PROGRAMS))
	$(PACK_IMAGE) -o dist/mpshare-talos-extension.tar -name mpshare-talos-extension manifest.yaml=dist/.stage/talos-manifest.yaml \
		$(call image_licences,rootfs/usr/local,talos) \
		$(foreach file,$(TALOS_FILES),$(file)=$(TALOS_SOURCE)/$(file)) $(call image_files,rootfs/usr/local/bin,$(TALOS_PROGRAMS))
