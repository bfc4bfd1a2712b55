test-setup: tools-old-cdi-hook
