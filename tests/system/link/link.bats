#!/usr/bin/env bats
# The link's C tests, on each provider that needs no device.

load ../../lib/helpers

# on_core NAME: the fabsock_rstream provider's tests.
on_core() {
	[[ -x $BUILD/tests/system/link/provider_test ]] || skip "this libfabric has no FI_EP_SOCK_STREAM"
	FI_PROVIDER_PATH=$BUILD/rstream/provider/.libs:$BUILD/sockets_prov/.libs:$BUILD/rxd/.libs \
		limited "$BUILD/tests/system/link/provider_test" "$1"
}

@test "links work on libfabric's tcp provider" {
	limited "$BUILD/tests/system/link/fabric_test" ofi:tcp
}

@test "links work without CQ data, as on iWARP" {
	need_hooks
	FABSOCK_TEST_IWARP=1 limited "$BUILD/tests/system/link/fabric_test" ofi:tcp
}

@test "fabsock_rstream works on libfabric's tcp provider" {
	on_core tcp
}

@test "links work on fabsock_sockets, over IPv4 and IPv6" {
	limited "$BUILD/tests/system/link/fabric_test" sockets
	grep -q ' lo$' /proc/net/if_inet6 || skip "there is no IPv6"
	limited "$BUILD/tests/system/link/fabric_test" sockets ::1
}

@test "fabsock_rstream works on fabsock_sockets" {
	on_core fabsock_sockets
}

@test "links work on fabsock_rxd" {
	limited "$BUILD/tests/system/link/fabric_test" rxd
}

@test "fabsock_rstream works on fabsock_rxd" {
	on_core fabsock_rxd
}

@test "a stream that waits for its upgrades gets its link back after a slow reader" {
	FABSOCK_TRANSPORT=sockets FABSOCK_UPGRADE_WAIT=30000 CONFORMANCE_HEAT_SECONDS=20 limited \
		"$SOURCE/tests/scenarios/conformance/run" --preload "$PRELOAD_LIBRARY" --require-fast --timeout 50 fast_again
}
