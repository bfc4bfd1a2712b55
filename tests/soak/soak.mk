# "make test" runs a short soak.
SOAK_LIVES ?= 5000
SOAK_SEED ?= 1

.PHONY: soak
soak: NODE_ENV += SOAK_LIVES SOAK_SEED
soak: build tools ## Run 5,000 containers while killing and freezing every part; set SOAK_LIVES and SOAK_SEED
	$(NODE_TEST) -timeout 3h -v ./tests/soak
