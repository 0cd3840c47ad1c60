#!/usr/bin/env bats
# The conformance cases on each transport.

load ../../lib/helpers
load ../../lib/conformance

@test "every conformance case passes on shm" {
	conforms_on shm
}

@test "every conformance case passes on ofi:tcp" {
	conforms_on ofi:tcp
}

@test "every conformance case passes on sockets" {
	conforms_on sockets
}

@test "bulk and closing cases pass without CQ data, as on iWARP" {
	need_hooks
	FABSOCK_TRANSPORT=sockets FABSOCK_TEST_IWARP=1 CONFORMANCE_HEAT_SECONDS=30 DEADLINE=600 limited \
		python3 "$SOURCE/tests/scenarios/conformance/run" --preload "$PRELOAD_LIBRARY" --require-fast --timeout 120 \
		bulk_both_ways one_way_stream half_close data_outlives
}

@test "every conformance case passes on rxd" {
	conforms_on rxd
}
