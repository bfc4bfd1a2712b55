# The packages for this machine are tested with every change; all of them, and their reproducibility, in test-full.

test-node: $(call needed_by,install,test-install-setup)
test-full: test-release $(OLD_CONTAINERDS:%=test-setup-containerd-%)
BUILD_TAGS += release

.PHONY: test-install-setup test-release

test-install-setup: dist-$(shell go env GOHOSTARCH) tools-debian

test-release: tools-debian tools-nfpm tools-cc-amd64 tools-cc-arm64
test-release: test-setup ## Check that fresh clones of HEAD build the same packages, and that "make install" works from one
	tests/install/release.sh dist/.stage/release
	$(NODE_TEST) -tags node,release -run ^TestRelease ./tests/install

test-setup-containerd-%: test-setup tools-containerd-% FORCE
	TESTNODE_CONTAINERD=$* $(MAKE) test-node NODE_PACKAGES=./tests/install TESTFLAGS='-run ^TestContainerd'
