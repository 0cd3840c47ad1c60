#!/usr/bin/env bats
# Between hosts, with many streams: nothing is lost that TCP would deliver, and no healthy stream is reset.

load ../../lib/helpers

setup() {
	need_hosts
	export FABSOCK_KEY_FILE=$BATS_TEST_TMPDIR/key FABSOCK_SPIN=0 DEADLINE=1800
	"$FABSOCK" keygen "$FABSOCK_KEY_FILE"
}

# mass ARGUMENT...: it makes its own pairs of hosts. LONG=1 chooses the long run.
mass() {
	local rounds=(--count 24 --jobs 8)
	[[ -z ${LONG:-} ]] || rounds=(--count 2000 --jobs 16)
	limited unshare -Urn "$BUILD/tests/random/mass/mass" "${rounds[@]}" "$@"
}

@test "faults among many streams, on kernel TCP" {
	mass
}

@test "faults among many streams, on sockets" {
	FABSOCK_TRANSPORT=sockets mass --preload "$PRELOAD" --fast 50
}

@test "faults among many streams, on rxd" {
	FABSOCK_TRANSPORT=rxd mass --preload "$PRELOAD" --fast 50 --durable 0
}
