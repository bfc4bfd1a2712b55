# The system that tests/vm boots: Debian 13 with its kernel. Without root, mmdebstrap needs the uidmap package.
find_debian
host_debs "$scratch/mmdebstrap" mmdebstrap
say "bootstrapping Debian 13"
"$scratch/mmdebstrap/usr/bin/mmdebstrap" --quiet --variant=essential --keyring="$debian_keyring" --skip=output/dev \
	--include=systemd-sysv,udev,dbus,kmod,tiny-initramfs,linux-image-cloud-amd64 \
	--customize-hook='chroot "$1" sh -c "mktirfs -o /initrd -m no -M no --include-modules=virtio_pci,virtio_blk,ext4 \$(ls /usr/lib/modules)"' \
	--customize-hook='cp -L "$1/vmlinuz" "$1/kernel"' \
	trixie "$scratch/root.tar" "$DEBIAN_MIRROR"
mkdir -p guest
tar -C guest -xf "$scratch/root.tar" ./kernel ./initrd
mv -f "$scratch/root.tar" guest/
