# Release builds (dist/linux-ARCH/PROGRAM), the packages made of them, and "make install".

ARCHES := amd64 arm64
HOST_ARCH := $(shell go env GOHOSTARCH)
TRIPLE_amd64 := x86_64-conda-linux-gnu
TRIPLE_arm64 := aarch64-conda-linux-gnu

# Nothing of the builder's machine or environment may reach a release.
RELEASE_ENV = GOOS=linux GOARCH=$(1) GOAMD64=v1 GOARM64=v8.0 GOFLAGS= GOEXPERIMENT= CGO_CPPFLAGS= \
	CGO_CFLAGS='-O2 -Wno-deprecated-declarations' CGO_LDFLAGS=-Wl,-z,lazy \
	CC=$(TRIPLE_$(1))-gcc PATH='$(CURDIR)'/.tools/cc-$(1)/bin:"$$PATH"

# $(call release_build,ARCH,CGO,FLAGS,PACKAGE). go-nvml leaves NVML's symbols
# unresolved until it has opened the library, so they must be bound lazily.
release_build = $(call go_build,$(2) $(call RELEASE_ENV,$(1)),$(3) -buildvcs=false -tags netgo$(COMMA)osusergo,$(4))
COMMA := ,

dist/linux-%: LDFLAGS += -s -w -buildid=

define release_rules
$(COMMANDS:%=dist/linux-$(1)/%): dist/linux-$(1)/%: FORCE
	$$(call release_build,$(1),$$(if $$(filter mpsd,$$*),1,0),,./cmd/$$*)

dist/linux-$(1)/mpshare-cdi-hook: FORCE
	$$(call release_build,$(1),1,,$(TOOLKIT)/cmd/nvidia-cdi-hook)

dist/linux-$(1)/mpsd dist/linux-$(1)/mpshare-cdi-hook: tools-cc-$(1)

dist/linux-$(1)/mpshare-runtime: | dist/linux-$(1)/mpshare-hook
	@ln -sfn mpshare-hook $$@
endef
$(foreach arch,$(ARCHES),$(eval $(call release_rules,$(arch))))

# mpshare-dra belongs in the image alone.
HOST_PROGRAMS := $(filter-out mpshare-dra,$(COMMANDS)) mpshare-cdi-hook mpshare-nomad
PREFIX ?= /usr/local
ifndef SOURCE_DATE_EPOCH
SOURCE_DATE_EPOCH := $(shell git log -1 --format=%ct 2>/dev/null || echo 0)
endif
PACKAGE_VERSION = $(shell packaging/package-version '$(VERSION)' $(SOURCE_DATE_EPOCH))
CHECKSUMS := cd dist && LC_ALL=C && sha256sum mpshare_* >SHA256SUMS

.PHONY: dist install uninstall

dist: $(ARCHES:%=dist-%) ## Build the tarballs, .debs, .rpms and their checksums into dist/
	$(CHECKSUMS)

# $(call stage,TREE,BIN-DIR,HOST-BIN-DIR). The manual comes from programs that run here.
define stage
@rm -rf $(1).manual
@umask 022 && SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) TZ=UTC bin/manual $(1).manual $(3)
@packaging/stage $(1) $(1).manual $(HOST_PROGRAMS:%=$(2)/%)
endef

bin/manual: FORCE
	$(call go_build,0,,./packaging/manual)

$(foreach arch,$(ARCHES),$(eval dist-$(arch): $(HOST_PROGRAMS:%=dist/linux-$(arch)/%)))

# Packages have no use for the tarball's uninstaller.
$(ARCHES:%=dist-%): dist-%: bin/manual dist/linux-$(HOST_ARCH)/mpsd dist/linux-$(HOST_ARCH)/mpshare-nri tools-nfpm FORCE
	$(call stage,dist/.stage/$*,dist/linux-$*,dist/linux-$(HOST_ARCH))
	@rm -f dist/mpshare_*_$*.* dist/SHA256SUMS
	tar -C dist/.stage/$* -T dist/.stage/$*/share/mpshare/files --transform 's,^,mpshare/,S' --format=gnu \
		--mtime=@$(SOURCE_DATE_EPOCH) --owner=root:0 --group=root:0 -c | gzip -n >dist/mpshare_$(PACKAGE_VERSION)_$*.tar.gz
	@rm dist/.stage/$*/share/mpshare/{files,uninstall}
	@find dist/.stage/$* -exec touch -hd @$(SOURCE_DATE_EPOCH) {} +
	@for format in deb rpm; do \
		ARCH=$* TREE=dist/.stage/$* PACKAGE_VERSION=$(PACKAGE_VERSION) SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) TZ=UTC \
		.tools/bin/nfpm package -f packaging/nfpm.yaml -p $$format -t dist/mpshare_$(PACKAGE_VERSION)_$*.$$format; done
	@$(if $(filter dist,$(MAKECMDGOALS)),,$(CHECKSUMS))

# Only the copying needs root, so Go need not be on root's PATH.
AS_OWNER = $$(dir='$(DESTDIR)$(PREFIX)'; until [[ -e $$dir ]]; do dir=$$(dirname "$$dir"); done; [[ -w $$dir ]] || echo sudo)

install: $(HOST_PROGRAMS:%=bin/%) bin/manual ## Install under PREFIX (/usr/local) and DESTDIR, with sudo if that needs it
	$(call stage,bin/.stage/tree,bin,bin)
	@$(AS_OWNER) packaging/install bin/.stage/tree '$(DESTDIR)$(PREFIX)'
	@echo 'Installed in $(DESTDIR)$(PREFIX). To start mpshare, run "sudo $(PREFIX)/bin/mpshare setup --restart".'

uninstall: ## Drain the node, undo "mpshare setup" and remove what "make install" installed
	@[[ -x '$(DESTDIR)$(PREFIX)/share/mpshare/uninstall' ]] || \
		{ echo 'mpshare is not installed in $(DESTDIR)$(PREFIX); set PREFIX' >&2; exit 1; }
	@$(AS_OWNER) '$(DESTDIR)$(PREFIX)/share/mpshare/uninstall' $(UNDO_FLAGS)
