# The CDI hook of a container toolkit before 1.18, which fails on the hooks that came later.
say "building nvidia-cdi-hook 1.17.8"
GOBIN=$tools/old-cdi-hook CGO_ENABLED=1 go install github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-cdi-hook@v1.17.8
