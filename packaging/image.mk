# The container image that the Helm chart runs. It follows dist.mk, whose rules it uses.

IMAGE_ARCHES ?= $(ARCHES)
IMAGE_PROGRAMS := $(COMMANDS) mpshare-cdi-hook
PACK_IMAGE = bin/pack-image -version '$(VERSION)' -arches '$(IMAGE_ARCHES)'

# $(call image_builds,PROGRAMS) are their release builds, and $(call image_files,FOLDER,PROGRAMS) puts those in an image.
image_builds = $(foreach arch,$(IMAGE_ARCHES),$(1:%=dist/linux-$(arch)/%))
image_files = $(foreach program,$(2),$(1)/$(program)=dist/linux-ARCH/$(program))

# $(call write_notices,NAME,PROGRAMS) gathers their modules' licences,
# and $(call image_licences,FOLDER,NAME) puts those and ours in an image.
write_notices = mkdir -p dist/.stage && packaging/notices $(call image_builds,$(2)) >dist/.stage/$(1).notices
image_licences = $(1)/share/licenses/mpshare/LICENSE=LICENSE $(1)/share/licenses/mpshare/NOTICES=dist/.stage/$(2).notices

.PHONY: image test-images test-all-images

image: bin/pack-image $(call image_builds,$(IMAGE_PROGRAMS)) ## Build the container image, dist/mpshare-image.tar
	@$(call write_notices,image,$(IMAGE_PROGRAMS))
	$(PACK_IMAGE) -o dist/mpshare-image.tar -name mpshare -command mpshare \
		$(call image_licences,usr/local,image) $(call image_files,usr/local/bin,$(IMAGE_PROGRAMS))

bin/pack-image: FORCE
	$(call go_build,0,,./packaging/image)

test-node: $(call needed_by,dra helm talos,test-images) $(call needed_by,dra helm,tools-kubernetes) $(call needed_by,talos,tools-talos)
test-full: test-all-images

# $(call test_arches,ARCHIVE). Tests need only this machine's architecture, but must not take any from an archive that is to be pushed.
test_arches = $(sort $(HOST_ARCH) $(foreach arch,$(ARCHES),$(shell grep -qsaF '"architecture":"$(arch)"' $(1) && echo $(arch))))

test-images:
	$(MAKE) image IMAGE_ARCHES='$(call test_arches,dist/mpshare-image.tar)'
	$(MAKE) talos-extension IMAGE_ARCHES='$(call test_arches,dist/mpshare-talos-extension.tar)'

test-all-images: ## Check the images' contents for every architecture
	$(MAKE) image talos-extension
	IMAGE_ARCHES='$(ARCHES)' go test -tags node -count=1 -run Image ./tests/talos
