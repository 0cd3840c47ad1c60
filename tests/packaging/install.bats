#!/usr/bin/env bats
# Installs from the tarball, deletes the build, and uses what is left: make check-install
# package/package.bats does the like from a clone, with the optimized build.

load ../lib/helpers

setup_file() {
	unset MAKEFLAGS MFLAGS MAKELEVEL
	export TARBALL=$BATS_FILE_TMPDIR/fabsock-test.tar.gz
	make -s -C "$BUILD" dist distdir=fabsock-test >/dev/null
	mv "$BUILD/fabsock-test.tar.gz" "$TARBALL"
}

setup() {
	WORK=$(mktemp -d /tmp/fabsock-test.XXXXXX)
	chmod 755 "$WORK"
	cd "$WORK" || return
	PREFIX=$WORK/prefix
	AS_USER=()
	((EUID)) || AS_USER=(setpriv --reuid nobody --regid nogroup --clear-groups)
}

teardown() {
	stop_all
	rm -rf "$WORK"
}

# Builds ./source out of its tree, checks uninstall, and leaves only the prefix.
install_and_delete() {
	mkdir build
	(cd build && ../source/configure --quiet --prefix "$PREFIX" --disable-dependency-tracking CFLAGS=-O0)
	make -s -C build -j "$(nproc)" install >/dev/null
	make -s -C build uninstall >/dev/null
	assert_equal "$(find "$PREFIX" ! -type d)" ""
	make -s -C build install >/dev/null
	rm -rf build source
}

assert_redis_is_fast() {
	local port run=("${AS_USER[@]}" "$PREFIX/bin/fabsock" run --transport "$1" --upgrade-wait 10000 --) before
	port=$(free_port)
	start redis "${run[@]}" redis-server --bind 127.0.0.1 --port "$port" --save ''
	wait_for_port "$port"
	before=$(interface_bytes)
	limited "${run[@]}" redis-benchmark -p "$port" -q -c 2 -n 20000 incr counter
	assert_equal "$(limited redis-cli -p "$port" get counter)" 20000
	assert_off_kernel $((20000 * 35)) "$before"
}

assert_installation_works() {
	local file name
	for file in lib/libfabsock-preload.so lib/libfabsock.so include/fabsock/rsocket.h share/man/man1/fabsock.1 \
		share/man/man3/fabsock.3 share/man/man7/fabsock.7 share/bash-completion/completions/fabsock \
		share/fabsock/systemd/redis-server.conf libexec/fabsock/postgres libexec/fabsock/unlist-preload \
		share/fabsock/alerts.yml lib/systemd/system/fabsock-metrics.{service,timer}; do
		[[ -e $PREFIX/$file ]] || fail "$file was not installed"
	done

	run -0 limited "${AS_USER[@]}" "$PREFIX/bin/fabsock" bench --seconds 0.01 --transport sockets,rxd
	for name in sockets rxd; do
		grep -E "^$name( +[0-9.]+){5}" <<<"$output"
		FI_PROVIDER_PATH=$PREFIX/lib/libfabric fi_info -l | grep -x "fabsock_$name:"
	done

	local flags
	read -ra flags < <(PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig pkg-config --cflags --libs fabsock)
	cc -o echo "$PREFIX/share/doc/fabsock/examples/echo.c" "${flags[@]}"
	assert_equal "$(LD_LIBRARY_PATH=$PREFIX/lib limited ./echo)" "100000 round trips over shm"

	# In a checked build this hook hands the stream back again and again.
	run -0 limited env LD_LIBRARY_PATH="$PREFIX/lib" FABSOCK_TEST_CHURN=100 FABSOCK_LOG=1 ./echo
	assert_contains "$output" "100000 round trips over shm"
	[[ $output != *"asked for kernel TCP"* ]] || fail "a release build obeyed FABSOCK_TEST_CHURN"

	isolate
	assert_redis_is_fast shm
}

@test "the tarball holds every file of the project" {
	[[ -e $SOURCE/.git ]] || skip "this is not a git checkout"
	git -C "$SOURCE" ls-files >tracked
	tar -tf "$TARBALL" | cut -d / -f 2- >distributed
	grep -qx configure.ac tracked
	assert_equal "$(grep -vxFf distributed tracked | grep -Ev '(^|/)\.')" ""
}

@test "the tarball installs a working fabsock, and uninstall leaves nothing" {
	mkdir source
	tar -xf "$TARBALL" -C source --strip-components 1
	install_and_delete
	assert_installation_works
}
