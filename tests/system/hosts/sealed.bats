#!/usr/bin/env bats
# What a packet capture shows of a trunk. One host is enough, since its trunks are sealed too.

load ../../lib/helpers

setup() {
	need unshare ip python3
	add_host alone -Ur || skip "namespaces cannot be made here"
	enter alone
}

# shows readable|sealed|kernel TRANSPORT [SERVER'S SETTINGS] [CLIENT'S SETTINGS]
shows() {
	local common="LD_PRELOAD=$PRELOAD FABSOCK_TRANSPORT=$2 FABSOCK_UPGRADE_AFTER=2" seconds=$((DEADLINE / 2))
	[[ $1 != kernel ]] || seconds=1
	run -0 limited python3 "$SOURCE/tests/system/hosts/overhear.py" "$common ${3:-}" "$common ${4:-}" $seconds
	assert_equal "$output" "$1"
}

@test "a trunk is sealed by default" {
	shows sealed sockets
	shows sealed rxd
}

@test "a trunk is plain only if both ends turn encryption off" {
	shows readable sockets FABSOCK_ENCRYPT=off FABSOCK_ENCRYPT=off
	shows sealed sockets FABSOCK_ENCRYPT=off
	shows sealed sockets "" FABSOCK_ENCRYPT=off
}

@test "either end's CPU may lack AES" {
	need_hooks
	shows sealed sockets FABSOCK_TEST_CHACHA=1
	shows sealed sockets "" FABSOCK_TEST_CHACHA=1
}

@test "without libsodium there is no trunk, unless both ends allow a plain one" {
	local lacks=LD_LIBRARY_PATH=$BATS_TEST_TMPDIR
	touch "$BATS_TEST_TMPDIR"/libsodium.so{,.23,.26}
	shows kernel sockets "$lacks"
	shows kernel sockets "" "$lacks FABSOCK_ENCRYPT=off"
	shows readable sockets "$lacks FABSOCK_ENCRYPT=off" "$lacks FABSOCK_ENCRYPT=off"
}
