#!/usr/bin/env bats
# Two RoCE guests, and a wire between them that drops and delays. This runs on the host: see `make check-rdma-wire`.

load ../../lib/helpers
load requester

SERVER=192.0.2.2
PORT=7000
export DEADLINE=120 POLL_SECONDS=0.3

setup_file() {
	"$SOURCE/tests/system/rdma/prepare" >/dev/null
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	limited "$FABSOCK" keygen key
	wire_does '{}'
	start wire "$SOURCE/tests/system/rdma/wire.py" "$PWD"
	wait_until test -e counts
}

teardown() {
	stop_all
	cat counts
}

wire_does() {
	echo "$1" >rules.new
	mv rules.new rules
}

counted() {
	jq ".$1 // 0" counts
}

# start_guest NAME ADDRESS ARGUMENT...: runs requester.py there. The key is copied, so that root owns it.
start_guest() {
	# shellcheck disable=SC2016 # for the guest's shell
	start "$1" env RDMA_GUEST_WIRE="$PWD/wire" RDMA_GUEST_ADDRESS="$2" \
		RDMA_GUEST_SHARES="$PWD${RDMA_GUEST_SHARES:+:$RDMA_GUEST_SHARES}" "$SOURCE/tests/system/rdma/guest" rxe \
		sh -c 'install -m 600 "$0" /run/key && exec env "$@"' "$PWD/key" FABSOCK_KEY_FILE=/run/key \
		FABSOCK_TRANSPORT="${TRANSPORTS:-hardware,sockets}" FABSOCK_LOG=1 LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" \
		LD_PRELOAD="$PRELOAD" "$REQUESTER" "${@:3}"
}

# begin MODE NUMBER...
begin() {
	start_guest server $SERVER serve $SERVER $PORT
	start_guest client 192.0.2.1 "$1" $SERVER $PORT "${@:2}"
}

# lose_for_a_minute RULES: leaves what the client has said meanwhile in the file `minute`.
lose_for_a_minute() {
	local first requests
	begin ask 4
	moves_to hardware
	first=$(lines) requests=$(said requests) KERNEL_BYTES=$(said kernel_bytes)
	wire_does "$1"
	run_for 60
	tail -n +"$first" client.log >minute
	echo "# $(($(said requests) - requests)) requests; $(counted roce_dropped) of RoCE's packets were lost;" \
		"the kernel carried $(($(said kernel_bytes) - KERNEL_BYTES)) bytes" >&3
	assert_below $((requests + 1000)) "$(said requests)"
	assert_below 30 "$(counted roce_dropped)"
	run -1 grep -E 'sockets|link-failed|trunk has ended' minute
}

@test "a minute of requests stays on hardware when 1% of RoCE's packets are lost" {
	lose_for_a_minute '{"roce_loss": 0.01, "delay": 0.001}'
	assert_equal "$(said kernel_bytes)" "$KERNEL_BYTES"
}

# A stream that loses two keep-alive probes in a row visits the kernel.
@test "a minute of requests stays on hardware when 1% of all packets are lost" {
	lose_for_a_minute '{"loss": 0.01, "delay": 0.001}'
	assert_below $(($(said kernel_bytes) - KERNEL_BYTES)) $(($(counted roce_bytes) / 10))
	moves_to hardware
}

@test "streams take the next transport when RoCE is cut, and return when it is mended" {
	begin ask 4
	moves_to hardware
	wire_does '{"roce_loss": 1}'
	moves_to sockets
	run_for 10
	wire_does '{}'
	moves_to hardware
}

@test "streams return when the whole wire was cut, with no other transport" {
	TRANSPORTS=hardware begin ask 4
	moves_to hardware
	wire_does '{"loss": 1}'
	wait_until grep -q 'trunk has ended' client.log
	sleep 5
	wire_does '{}'
	run_for 2
	moves_to hardware
}

@test "where RoCE does not pass, few streams wait for it" {
	wire_does '{"roce_loss": 1}'
	begin visit 30
	wait_until grep -qx 'done' client.log
	assert_equal "$(grep -c '^sockets ' client.log)" 30
	assert_below 0 "$(counted roce_dropped)"
	assert_below "$(grep -Ec '^sockets ([3-9]|[0-9]{2,})$' client.log)" 6
}

@test "RoCE's packets have the traffic class of the client's socket" {
	begin ask 1 104
	moves_to hardware
	assert_below 100 "$(counted roce_class_104)"
	assert_equal "$(counted roce_class_0)" 0
}
