#!/usr/bin/env bats
# A peer of the release before trunks gets links of its own kind. `make check-previous` builds it.

load ../helpers
load ../remote/hosts

setup() {
	local why
	[[ -e ${PREVIOUS_PRELOAD:-} ]] || fail "make check-previous runs these tests"
	why=$(hosts_possible) || skip "namespaces with veth and nftables cannot be made here: ${why%%$'\n'*}"
	cd "$BATS_TEST_TMPDIR" || return
	hosts_up
	"$FABSOCK" keygen key
}

teardown() {
	stop_all
	hosts_down
}

# converse TRANSPORT CLIENT'S_HOST old|new old|new: the last two are the server's library and the client's.
converse() {
	# The old one stays on the kernel when it sees a setting that it does not know.
	# shellcheck disable=SC2034 # used through the references
	local old=(env -u FABSOCK_CONFIG LD_PRELOAD="$PREVIOUS_PRELOAD") new=(env LD_PRELOAD="$PRELOAD")
	local -n in_server=$3 in_client=$4
	local end=(FABSOCK_TRANSPORT="$1" FABSOCK_KEY_FILE=key CONFORMANCE_REQUIRE_FAST=1 CONFORMANCE_HEAT_SECONDS=30
		python3 "$BATS_TEST_DIRNAME/end.py")
	start server nsenter --preserve-credentials -U -n -t "${HOSTS[server]}" \
		"${in_server[@]}" "${end[@]}" listen "$SERVER_IP" "$PORT"
	wait_until server_listens
	on "$2" timeout "$DEADLINE" "${in_client[@]}" "${end[@]}" connect "$SERVER_IP" "$PORT"
	wait_until has_ended "$STARTED"
	assert_equal "$(<server.log)" 'done'
}

either_end_is_old() {
	converse "$@" old new
	converse "$@" new old
}

@test "an old peer on another host is fast on sockets" {
	either_end_is_old sockets client
}

@test "an old peer on another host is fast on rxd" {
	either_end_is_old rxd client
}

@test "an old peer on this host is fast on shm" {
	either_end_is_old shm server
}
