# What scripts/demo, scripts/check and .ci/run share. They run at the top of the source tree.
# shellcheck shell=bash

# shellcheck disable=SC2034 # for the scripts that source this
BUILD_PACKAGES=(autoconf automake gcc libc6-dev libtool make pkg-config libfabric-dev libibverbs-dev librdmacm-dev
	libsodium-dev)
BUILD=${BUILD:-$PWD/build}
JOBS=${JOBS:-$(nproc)}

# listed FILE...: prints the packages in lists that may have comments.
listed() {
	sed 's/#.*//' "$@" | xargs -n 1
}

is_installed() {
	[[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]
}

# install_packages PACKAGE...: installs those that are missing.
install_packages() {
	local package missing=() sudo=()

	if ! command -v dpkg-query >/dev/null; then
		echo "This is not Debian or Ubuntu. Going on as if these packages were installed: $*" >&2
		return
	fi
	for package; do
		is_installed "$package" || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	if ((EUID)); then
		sudo=(sudo)
		if ! command -v sudo >/dev/null; then
			echo "There is no sudo. As root, run: $PWD/scripts/install-packages ${missing[*]}" >&2
			return 1
		fi
	fi
	echo "Installing ${missing[*]}"
	"${sudo[@]}" scripts/install-packages "${missing[@]}"
}

# build [CONFIGURE-OPTION...]: builds in $BUILD.
build() {
	local source=$PWD

	echo "Building in $BUILD"
	[[ -x configure && -e Makefile.in && -e build-aux/ltmain.sh ]] || autoreconf --install >/dev/null
	mkdir -p "$BUILD"
	(cd "$BUILD" && "$source/configure" --quiet "$@")
	make --silent -C "$BUILD" -j "$JOBS" >/dev/null
}
