#!/usr/bin/env bats
# What streams that share a trunk are promised, between real processes.

load ../../lib/helpers

# cases_pass_on TRANSPORT [PART_OF_A_NAME...]
cases_pass_on() {
	FABSOCK_TRANSPORT=$1 CONFORMANCE_HEAT_SECONDS=30 DEADLINE=600 limited python3 "$SOURCE/tests/scenarios/conformance/run" \
		--cases "$SOURCE/tests/scenarios/trunk/cases" --preload "$PRELOAD" --require-fast --timeout 120 "${@:2}"
}

figure() {
	awk -v name="$1" '$1 == name { print $2 }' <<<"$output"
}

@test "streams share a trunk on sockets" {
	cases_pass_on sockets
}

@test "streams share a trunk on rxd" {
	# No frame is held here, so one such case is enough.
	cases_pass_on rxd unread bulk sleeps silent killed
}

@test "a killed peer's last bytes arrive on libfabric's tcp provider, and on shm" {
	cases_pass_on ofi:tcp killed
	cases_pass_on shm killed
}

@test "5,000 busy streams take few descriptors, and little memory once idle" {
	ulimit -n 8192 || skip "RLIMIT_NOFILE is too low"
	# On a slow machine a round takes so long that streams would count as idle, and be searching when we count.
	DEADLINE=300 run -0 preloaded FABSOCK_TRANSPORT=sockets FABSOCK_UPGRADE_AFTER=0 FABSOCK_IDLE=600 \
		"$BUILD/bench/streams" many --count 5000 --seconds 120 --exchanges 1 --idle 2
	echo "$output"
	assert_equal "$(figure fast)" 5000
	assert_below "$(figure hidden_descriptors)" 21
	# The figure is for both ends together.
	[[ $SANITIZER_RUNTIME ]] || assert_below "$(figure idle_bytes_each)" 8193
}
