# "make test" runs a short soak.
SOAK_LIVES ?= 5000
SOAK_SEED ?= 1
SOAK_DEATHS ?= 1000

.PHONY: soak soak-deaths
soak: NODE_ENV += SOAK_LIVES SOAK_SEED SOAK_RELEASE
soak: SOAK_RELEASE ?= $(CURDIR)/$(RELEASE_TREE)/bin
soak: build tools last-release ## Run 5,000 containers while breaking every part; set SOAK_LIVES, and SOAK_SEED='1 2 3' for three at once
	$(NODE_TEST) -timeout 3h -parallel $(words $(SOAK_SEED)) -run '^TestSoak$$' -v ./tests/soak

soak-deaths: NODE_ENV += SOAK_DEATHS
soak-deaths: build tools ## End 1,000 busy clients in every way, while restarting mpsd and the guardian; set SOAK_DEATHS
	$(NODE_TEST) -run '^TestBusyClientsDie$$' -v ./tests/soak
