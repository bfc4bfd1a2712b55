# "make help" lists the targets. A *.mk file in packaging/ or in a folder of tests/
# adds to them: see docs/testing.md.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
MAKEFLAGS += --no-builtin-rules --no-print-directory

ifndef VERSION
VERSION := $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
endif
LDFLAGS = -X mpshare.dev/mpshare/internal/version.Version=$(VERSION)
# go-nvml wraps functions that NVIDIA has deprecated, and gcc would list them all.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

SOURCES = $(shell find . \( -name '.?*' -o -path ./bin -o -path ./dist \) -prune -o -name '$(1)' -print)
MODULES = $(dir $(call SOURCES,go.mod))
COMMANDS := $(patsubst cmd/%/main.go,%,$(wildcard cmd/*/main.go))
TOOLKIT := github.com/NVIDIA/nvidia-container-toolkit
RACE_PROGRAMS := $(addprefix bin/race/,mpsd mpshare-nri mpshare-hook mpshare-cdi-hook)
NODE_PACKAGES = $(sort $(dir $(shell grep -lE '^//go:build.*\bnode\b' $(call SOURCES,*_test.go))))
# These need programs from conda-forge, or the releases that its compilers build.
CONDA_PACKAGES = $(filter ./plugin/dra/% $(addprefix ./tests/,engines/ helm/ install/ talos/),$(NODE_PACKAGES))
OLD_CONTAINERDS := 1.7.32 2.1.9 2.2.10
BUILD_TAGS := node

# A test node needs root. These variables reach it through sudo.
NODE_ENV = PATH HOME TESTNODE_BIN TESTNODE_CONTAINERD TESTNODE_SCHEDULER
SUDO = $(if $(filter 0,$(shell id -u)),,sudo) env $(foreach v,$(NODE_ENV),$(if $($(v)),'$(v)=$($(v))'))
HIDE_CONDA = $(if $(WITHOUT_CONDA),'$(CURDIR)/tests/tools/without-conda')
NODE_TEST = go test -tags node -count=1 -timeout 40m -exec "$(SUDO) $(HIDE_CONDA)" $(TESTFLAGS)

# $(call needed_by,FOLDERS,TARGETS) is TARGETS, if test-node is to run tests in a folder with one of those names.
needed_by = $(if $(filter $(1),$(subst /, ,$(NODE_PACKAGES))),$(2))

# $(call go_build,CGO,ARGUMENTS) builds the target. Go writes to a staging folder, where
# it can tell what is up to date, and a rename replaces a program that tests may be running.
define go_build
@echo "go build $@"
@mkdir -p $(@D)/.stage && stage=$(abspath $(@D))/.stage/$(@F) && exec 9>"$$stage.lock" && flock 9 && \
	CGO_ENABLED=$(1) go build $(2) -trimpath -ldflags '$(LDFLAGS)' -o "$$stage" $(3) && \
	{ [[ $$stage -ef $@ ]] || { ln -f "$$stage" "$$stage.new" && mv -f "$$stage.new" $@; }; }
endef

.PHONY: help build tools demo test test-conda test-setup test-unit test-node test-full test-race fuzz lint clean FORCE

help: ## List the targets
	@grep -hE '^[a-z0-9%-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 28

build: $(COMMANDS:%=bin/%) bin/mpshare-runtime bin/mpshare-cdi-hook ## Build the programs into bin/

# Of our commands, only mpsd needs cgo, for NVML. The rest are static.
$(COMMANDS:%=bin/%): bin/%: FORCE
	$(call go_build,$(if $(filter mpsd,$*),1,0),,./cmd/$*)

bin/mpshare-runtime: | bin/mpshare-hook
	@ln -sfn mpshare-hook $@

# NVIDIA's nvidia-cdi-hook, of the version that writes mpsd's CDI spec. Our name for it leaves the host's own alone.
%/mpshare-cdi-hook: LDFLAGS += -X $(TOOLKIT)/internal/info.version=$(shell go list -m -f '{{.Version}}' $(TOOLKIT))
bin/mpshare-cdi-hook bin/race/mpshare-cdi-hook: FORCE
	$(call go_build,1,,$(TOOLKIT)/cmd/nvidia-cdi-hook)

tools: bin/testnode simulator tools-core ## Build the test node and the simulator, and install containerd and runc

tools-%: FORCE ## Install one group of tests/tools/groups into .tools/
	@tests/tools/install $*

bin/testnode: FORCE
	$(call go_build,0,,./tests/testnode)

demo: build tools ## Watch a real containerd share a simulated GPU
	@$(SUDO) bin/testnode --gpus tests/nodes/t4.yaml -- tests/demo/demo.sh

test: ## Run the unit tests, then the tests on test nodes, with nothing from conda-forge
	$(MAKE) test-unit test-node WITHOUT_CONDA=1 NODE_PACKAGES='$(filter-out $(CONDA_PACKAGES),$(NODE_PACKAGES))'

test-conda: ## Run the other tests on test nodes: Kubernetes, the engines, the packages and the images
	$(MAKE) test-node NODE_PACKAGES='$(CONDA_PACKAGES)'

test-setup: build tools

test-unit: test-setup ## Run the unit tests, under the race detector
	for module in $(MODULES); do $(HIDE_CONDA) go -C $$module test -race $(TESTFLAGS) ./...; done

test-node: test-setup ## Run the tests that need root; TESTFLAGS='-run Grant -v' narrows them
	@echo "go test -tags node $(TESTFLAGS) $(NODE_PACKAGES)"
	@$(NODE_TEST) $(NODE_PACKAGES)

test-full: test test-conda test-tidy test-race fuzz $(OLD_CONTAINERDS:%=test-containerd-%) ## Run the slow suites too

test-containerd-%: test-setup tools-containerd-% FORCE ## Run the main end-to-end tests on an older containerd
	$(MAKE) test-node TESTNODE_CONTAINERD=$* NODE_PACKAGES=./tests/e2e TESTFLAGS='-run ^TestGrant'

test-race: test-setup $(RACE_PROGRAMS) ## Run the end-to-end, engine and soak tests on daemons built with the race detector
	$(MAKE) test-node TESTNODE_BIN=$(CURDIR)/bin/race NODE_PACKAGES='./tests/e2e ./tests/engines ./tests/soak'

bin/race/%: FORCE
	$(call go_build,1,-race,./cmd/$*)

# mpsd looks for the hooks beside itself.
bin/race/mpshare-hook: FORCE
	$(call go_build,0,,./cmd/mpshare-hook)

test-tidy: FORCE ## Check that go.mod and go.sum are tidy
	for module in $(MODULES); do go -C $$module mod tidy -diff; done

FUZZ_TIME ?= 20s
fuzz: ## Fuzz each parser for FUZZ_TIME
	@grep -oE '^func Fuzz\w+' $(call SOURCES,*_test.go) | while IFS=': ' read -r file _ name; do \
		go test -C "$${file%/*}" -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZ_TIME); done

lint: tools-lint ## Run go vet and golangci-lint on all code
	for module in $(MODULES); do (cd $$module && go vet -tags '$(BUILD_TAGS)' ./... && \
		'$(CURDIR)'/.tools/bin/golangci-lint run --allow-serial-runners --build-tags "$$(tr ' ' , <<<'$(BUILD_TAGS)')"); done

clean: ## Remove what was built; .tools/ stays
	rm -rf bin dist

include $(wildcard tests/*/*.mk packaging/*.mk)
