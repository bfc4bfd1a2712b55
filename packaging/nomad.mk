# mpshare-nomad is a module of its own. Nomad runs every file in its plugin_dir, so that gets a folder.

build: bin/nomad-plugins/mpshare-nomad

%/mpshare-nomad: LDFLAGS += -X main.version=$(VERSION)

bin/mpshare-nomad: FORCE
	$(call go_build,0,-C plugin/nomad,.)

bin/nomad-plugins/mpshare-nomad: | bin/mpshare-nomad
	@mkdir -p $(@D) && ln -sfn ../mpshare-nomad $@

$(ARCHES:%=dist/linux-%/mpshare-nomad): dist/linux-%/mpshare-nomad: FORCE
	$(call release_build,$*,0,-C plugin/nomad,.)
