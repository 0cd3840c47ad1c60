# Shared by the builds for other platforms, which have no libfabric to link. They work in the current folder.
# shellcheck shell=bash disable=SC2154 # the scripts set $source

# need PROGRAM PACKAGE
need() {
	command -v "$1" >/dev/null && return
	echo "$1 is missing: install the package $2" >&2
	exit 1
}

# borrow_headers PATH...: lets the other compiler see these of the host's headers.
borrow_headers() {
	local path name
	mkdir -p headers/sys
	for path; do
		name=${path#*-linux-gnu/}
		ln -sfn "/usr/include/$path" "headers/$name"
	done
}

# build_for_platform COMPILER [CONFIGURE-OPTION...]
build_for_platform() {
	[[ -e Makefile ]] || "$source/configure" --quiet --disable-fabric --enable-checks --enable-werror CC="$1" \
		CPPFLAGS="-idirafter $PWD/headers" "${@:2}"
	make --silent -j "$(nproc)" all tests/scenarios/scenarios tests/random/differential/differential >/dev/null
}
