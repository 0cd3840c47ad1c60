#!/usr/bin/env bats
# The conformance cases on each transport. The cases mostly wait, so several run at a time.

load helpers

cases() {
	sed -n '/^@case/{n;s/^def \([a-z_0-9]*\).*/\1/p}' "$SOURCE"/tests/conformance/cases/*.py
}

conforms_on() {
	export FABSOCK_TRANSPORT=$1 CONFORMANCE_HEAT_SECONDS=30
	# Unbuffered, the runners would mix their lines.
	unset PYTHONUNBUFFERED
	DEADLINE=600 run limited xargs -P 4 -n 6 python3 "$SOURCE/tests/conformance/run" --preload "$PRELOAD_LIBRARY" --require-fast \
		--timeout 120 < <(cases)
	grep -v '^ok ' <<<"$output"
	assert_equal "$status" 0
	assert_equal "$(awk '$1 == "ok" { print $2 }' <<<"$output" | sort -u)" "$(cases | sort)"
}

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
	FABSOCK_TRANSPORT=sockets FABSOCK_TEST_IWARP=1 CONFORMANCE_HEAT_SECONDS=30 DEADLINE=600 limited \
		python3 "$SOURCE/tests/conformance/run" --preload "$PRELOAD_LIBRARY" --require-fast --timeout 120 \
		bulk_both_ways one_way_stream half_close data_outlives
}

@test "every conformance case passes on rxd" {
	conforms_on rxd
}
