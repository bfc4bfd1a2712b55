# apidiff, which compares the exported Go API with the last release's.
go_install golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f
