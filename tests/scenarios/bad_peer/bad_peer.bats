#!/usr/bin/env bats
# Peers that break the protocol, against a server that must not crash, spin or leak. The faults are in peer.c.

load ../../lib/helpers

PEER=$BUILD/tests/scenarios/bad_peer/peer

# The server's descriptors, and its mappings of shared memory.
holdings() {
	find "/proc/$1/fd" -mindepth 1 ! -lname '*fabsock-status*' | wc -l
	grep -cE 'memfd:(puppet|spare|mailbox|fabsock-mailbox)' "/proc/$1/maps" || true
}

holds() {
	[[ $(holdings "$1") == "$2" ]]
}

has_descriptors() {
	find "/proc/$1/fd" -lname "$2" | grep -q .
}

# commit KIND WAY...: commits each fault of the kind against a server that waits in each of the ways.
commit() {
	local way port before faults fault
	need python3
	faults=$("$PEER" "$1")
	[[ $faults ]]
	for way in "${@:2}"; do
		port=$(free_port)
		start_preloaded "$way" FABSOCK_TRANSPORT=shm "${SETTING:-FABSOCK_UPGRADE_AFTER=0}" \
			python3 "$BATS_TEST_DIRNAME/echo.py" "$port" "$way"
		wait_for_port "$port"
		[[ $way != epoll ]] || wait_until has_descriptors "$STARTED" '*eventpoll*'
		before=$(holdings "$STARTED")
		for fault in $faults; do
			echo "$fault, with $way"
			limited "$PEER" "$STARTED" "$port" "$fault"
		done
		wait_until holds "$STARTED" "$before" || { ls -l "/proc/$STARTED/fd"; false; }
	done
}

@test "wrong offsets, credits, notices and messages, and scribbling, reset that one stream" {
	commit reset threads epoll poll
}

@test "a wrong message that names no stream ends the channel, and its streams go on over the kernel" {
	commit end_of_channel threads epoll
}

@test "closing a sleeper's doorbell ends the channel" {
	commit doorbells epoll poll
}

@test "an offer of unsafe memory, or without a proof, is declined" {
	commit decline threads epoll
}

@test "an offer is not accepted on a channel that is about to end" {
	commit stopped epoll
}

@test "floods and messages out of turn do no harm" {
	commit no_harm threads epoll
}

@test "a proof of another socket, or from another channel, is refused" {
	commit refusal epoll
}

@test "a process of the peer's own user can neither join a rendezvous nor hold it up" {
	commit bystanders epoll
}

@test "a descriptor whose close blocks holds nothing up" {
	commit no_hold_up epoll
}

@test "a process gets few channels, and all of them together no more pooled links than one" {
	SETTING=FABSOCK_MEMORY=2M commit limits epoll
}

@test "another user can neither join a rendezvous nor hold it up" {
	((EUID == 0)) && setpriv --reuid 54321 true || skip "only root can act as another user"
	commit upgrade threads epoll
}
