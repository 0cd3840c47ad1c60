#!/usr/bin/env bats
# Programs that are hard to accelerate, and their neighbours that only the kernel can serve.

load ../../lib/helpers

HERE=$SOURCE/tests/scenarios/conformance

# passes FILE [OPTION...]: every case in reach/FILE.py.
passes() {
	cp "$HERE/reach/$1.py" "$BATS_TEST_TMPDIR"
	CONFORMANCE_HEAT_SECONDS=${HEAT:-30} DEADLINE=600 limited python3 "$HERE/run" --cases "$BATS_TEST_TMPDIR" \
		--preload "$PRELOAD_LIBRARY" --timeout 120 "${@:2}"
}

need_rings() {
	python3 -c 'import ctypes; ctypes.CDLL("liburing.so.2")' || skip "liburing is not installed"
	python3 -c 'import ctypes as c; assert c.CDLL(None).syscall(425, 1, c.create_string_buffer(120)) >= 0' ||
		skip "io_uring is turned off"
}

need_network() {
	need nft cc
	unshare -n nft 'add table ip t; add chain ip t c { type nat hook output priority -100; }' ||
		skip "there can be no namespace with NAT here"
}

@test "options, Fast Open, a sidecar and a fork in a handler get shm" {
	need_rings
	need_network
	mkdir "$BATS_TEST_TMPDIR/meet"
	FABSOCK_MEET=$BATS_TEST_TMPDIR/meet passes basics --require-fast to_a_local_sidecar
	passes basics --require-fast
}

@test "options, Fast Open, a sidecar and a fork in a handler do no wrong on sockets" {
	need_rings
	need_network
	FABSOCK_TRANSPORT=sockets HEAT=1 passes basics
}

@test "a set that is waited for keeps its streams on shm" {
	passes nested_sets --require-fast
}

@test "a set that is waited for does no wrong on sockets" {
	FABSOCK_TRANSPORT=sockets HEAT=1 passes nested_sets
}

@test "io_uring beside streams on shm" {
	need_rings
	passes rings --require-fast
}

@test "io_uring beside streams on sockets" {
	need_rings
	FABSOCK_TRANSPORT=sockets passes rings --require-fast
}
