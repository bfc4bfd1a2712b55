# "make test" runs a short soak.
SOAK_LIVES ?= 5000
SOAK_SEED ?= 1

.PHONY: soak
soak: NODE_ENV += SOAK_LIVES SOAK_SEED SOAK_RELEASE
soak: SOAK_RELEASE ?= $(CURDIR)/$(RELEASE_TREE)/bin
soak: build tools last-release ## Run 5,000 containers while breaking every part; set SOAK_LIVES, and SOAK_SEED='1 2 3' for three at once
	$(NODE_TEST) -timeout 3h -parallel $(words $(SOAK_SEED)) -v ./tests/soak
