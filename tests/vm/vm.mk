test-full: test-vm
BUILD_TAGS += vm

.PHONY: test-vm
test-vm: simulator dist-amd64 tools-core tools-qemu tools-guest ## Install, upgrade and remove the .deb on a booted Debian, in QEMU
	go test -tags vm -count=1 -timeout 60m -v $(TESTFLAGS) ./tests/vm
