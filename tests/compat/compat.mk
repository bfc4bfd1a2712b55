# The last release, which this tree must be able to replace and to give way to.
LAST_RELEASE := 1927a49
RELEASE_TREE := bin/release/$(LAST_RELEASE)

test-full: test-compat
BUILD_TAGS += compat

.PHONY: test-compat last-release

test-compat: NODE_ENV += RELEASE_TREE
test-compat: tools-apidiff tools-kubernetes tools-engines
test-compat: build tools last-release ## Compare this tree with the last release, and upgrade and roll back under clients
	RELEASE_TREE=$(RELEASE_TREE) go test -tags compat -count=1 -timeout 40m $(TESTFLAGS) -skip ^TestUpgrade ./tests/compat
	$(NODE_TEST) -tags compat -run ^TestUpgrade ./tests/compat

last-release: | $(RELEASE_TREE)
	$(MAKE) -C $(RELEASE_TREE) build VERSION=$(LAST_RELEASE)

$(RELEASE_TREE):
	@git cat-file -e '$(LAST_RELEASE)^{commit}' || \
		{ echo 'This needs the history of a full clone: run "git fetch --unshallow".' >&2; exit 1; }
	rm -rf $(@D) && mkdir -p $@.new && git archive $(LAST_RELEASE) | tar -x -C $@.new && mv $@.new $@
