# Helpers for the scripts in groups/. The installer sets $group, $tools (the
# working directory) and $scratch (removed afterwards). None of them needs root.

say() { echo "tools: $group: $*"; }
die() { say "$*"; exit 1; }

# publish FILE...: moves programs into bin/, in one step each, as tests may be running them.
publish() { mv -f "$@" "$tools/bin/"; }

# expose FILE...: links programs into bin/.
expose() {
	local file
	for file; do
		[[ -x $file ]] || die "its packages no longer hold $file"
		ln -sfr "$file" "$tools/bin/"
	done
}

# go_install [FLAG...] PACKAGE@VERSION...: builds into bin/, without cgo unless CGO=1.
go_install() {
	say "building ${*: -1}"
	GOBIN=$scratch/go CGO_ENABLED=${CGO:-0} go install "$@"
	publish "$scratch"/go/*
}

# go_wrapper MODULE@VERSION: enters a new module that requires it. That builds
# programs which "go install" refuses for the replace lines in their go.mod.
go_wrapper() {
	cd "$(mktemp -d -p "$scratch")"
	go mod init wrapper 2>/dev/null
	go mod edit -require "$1"
}

# conda DIR PACKAGE=VERSION...: makes DIR an environment of conda-forge packages.
conda() {
	local dir=$tools/$1
	need_micromamba
	say "fetching ${*:2} from conda-forge"
	rm -rf "$dir"
	micromamba create -q -y -p "$dir" --override-channels -c conda-forge "${@:2}"
}

need_micromamba() {
	PATH=$PATH:$tools/micromamba/usr/bin:$tools/micromamba/bin
	command -v micromamba >/dev/null && return
	local manager
	for manager in mamba conda; do
		manager=$(type -P $manager) || continue
		say "fetching micromamba with $manager"
		"$manager" create -q -y -p "$tools/micromamba" --override-channels -c conda-forge micromamba && return
	done
	if command -v brew >/dev/null && brew install micromamba; then return; fi
	if (host_debs micromamba micromamba) && micromamba --version >/dev/null; then return; fi
	die "micromamba is needed, and no package manager here has it; install it as the Mamba manual says, put it on PATH and try again"
}

# fetch_debs DIR APT-OPTION... -- PACKAGE...: unpacks packages into DIR, without their dependencies.
fetch_debs() {
	local dir=$1 options=() debs deb
	shift
	while [[ $1 != -- ]]; do options+=("$1") && shift; done
	debs=$(mktemp -d -p "$scratch")
	(cd "$debs" && apt-get -qq -o APT::Sandbox::User="$(id -un)" "${options[@]}" download "${@:2}") || return
	mkdir -p "$dir"
	for deb in "$debs"/*.deb; do dpkg-deb -x "$deb" "$dir" || return; done
}

# host_debs DIR PACKAGE...: unpacks this distribution's packages into DIR.
host_debs() {
	command -v apt-get >/dev/null || die "${*:2} come from apt, so this needs Debian or Ubuntu"
	say "fetching ${*:2} with apt"
	fetch_debs "$1" -- "${@:2}" 2>/dev/null && return

	# The system's package lists are missing or old, so keep lists of our own.
	local state=$scratch/apt-host
	local options=(-o Dir::State::Lists="$state/lists" -o Dir::Cache="$state/cache")
	mkdir -p "$state"/{lists/partial,cache}
	apt-get -qq -o APT::Sandbox::User="$(id -un)" "${options[@]}" update || true
	fetch_debs "$1" "${options[@]}" -- "${@:2}"
}

# debian_debs DIR SUITE COMPONENT PACKAGE...: unpacks packages of one Debian
# release into DIR, whichever distribution this is.
debian_debs() {
	say "fetching ${*:4} from Debian $2"
	debian_apt "$2" "$3"
	fetch_debs "$1" "${apt_options[@]}" -- "${@:4}"
}

# debian_tree DIR SUITE PACKAGE...: the same, with all that the packages depend on.
debian_tree() {
	local packages
	say "fetching ${*:3} and their dependencies from Debian $2"
	debian_apt "$2" main
	packages=$(apt-get "${apt_options[@]}" --simulate --no-install-recommends install "${@:3}" | sed -n 's/^Inst \(\S*\).*/\1/p')
	fetch_debs "$1" "${apt_options[@]}" -- $packages
}

# debian_apt SUITE COMPONENT: sets apt_options, with which apt sees that release alone, and nothing installed.
debian_apt() {
	local state=$scratch/apt-$1-$2
	apt_options=(-o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/none"
		-o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status" -o Dir::Cache="$state/cache")
	find_debian
	mkdir -p "$state"/{lists/partial,cache,none}
	touch "$state/status"
	echo "deb [target=Packages signed-by=$debian_keyring] $DEBIAN_MIRROR $1 $2" >"$state/sources.list"
	apt-get -qq -o APT::Sandbox::User="$(id -un)" "${apt_options[@]}" update --error-on=any
}

# find_debian sets DEBIAN_MIRROR and debian_keyring. Ubuntu's apt knows neither, but
# it packages Debian's keyring, and debootstrap, which knows Debian's default mirror.
find_debian() {
	debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg
	if [[ ! -f $debian_keyring ]]; then
		debian_keyring=$scratch/keyring$debian_keyring
		[[ -f $debian_keyring ]] || host_debs "$scratch/keyring" debian-archive-keyring
	fi
	: "${DEBIAN_MIRROR:=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\|/debian/$|p' | sed -n 1p)}"
	if [[ -z $DEBIAN_MIRROR ]]; then
		host_debs "$scratch/debootstrap" debootstrap
		DEBIAN_MIRROR=$(sed -n 's|^DEF_MIRROR="\(.*/debian\)"$|\1|p' "$scratch/debootstrap/usr/sbin/debootstrap")
	fi
	[[ -n $DEBIAN_MIRROR ]] || die "apt knows no Debian mirror; set DEBIAN_MIRROR to the address of one"
}

# build_containerd VERSION MODULE: builds an older containerd into containerd-VERSION/.
build_containerd() (
	say "building containerd $1"
	go_wrapper "$2@v$1"
	CGO_ENABLED=0 go build -mod=mod -tags no_aufs,no_btrfs,no_devmapper,no_zfs \
		-ldflags "-X $2/version.Version=v$1" -o "$tools/containerd-$1/" \
		"$2"/cmd/{containerd,ctr,containerd-shim-runc-v2}
)

# build_scheduler VERSION: builds a kube-scheduler into scheduler-VERSION/, which takes several minutes.
build_scheduler() (
	say "building kube-scheduler $1"
	go_wrapper "k8s.io/kubernetes@v$1"
	# Kubernetes keeps its k8s.io modules in its own tree: point them at their releases.
	sed -n "s|^\s*\(k8s.io/\S*\) => ./staging.*|-replace=\1=\1@v0.${1#1.}|p" \
		"$(cd / && go list -m -f '{{.GoMod}}' "k8s.io/kubernetes@v$1")" | xargs go mod edit
	CGO_ENABLED=0 go build -mod=mod -ldflags "-X k8s.io/component-base/version.gitVersion=v$1" \
		-o "$tools/scheduler-$1/" k8s.io/kubernetes/cmd/kube-scheduler
)
