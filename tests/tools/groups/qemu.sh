# QEMU and mke2fs for tests/vm, with their own loader and libraries, so that they run on any distribution.
rm -rf qemu
debian_tree qemu trixie qemu-system-x86 e2fsprogs libarchive13t64
