#!/usr/bin/env bats
# Streams of processes that have no netlink, or a user namespace that hides who their peers are.

load command

# as_user UID: sets $AS to what runs a command as that user, and $PRIVATE to the same under PrivateUsers=true.
as_user() {
	[[ $PUBLIC ]] || as_nobody
	AS=(setpriv --reuid "$1" --regid "$1" --clear-groups)
	PRIVATE=("${AS[@]}" unshare -c)
	"${PRIVATE[@]}" true || skip "no user namespace can be made"
}

# run_peer server|client CODE WRAPPER...
run_peer() {
	start "$1" "${@:3}" env FABSOCK_TRANSPORT=shm \
		LD_PRELOAD="${SANITIZER_RUNTIME:+$SANITIZER_RUNTIME:}$PUBLIC/lib/libfabsock-preload.so" \
		python3 "$PUBLIC/peer.py" "$1" "$PORT" "$2"
	if [[ $1 == server ]]; then
		SERVER=$STARTED
		wait_for_port "$PORT"
	fi
}

# The client's `heat` ends only when the kernel's counters stand still.
is_accelerated() {
	run_peer client 'heat(sock); hold()' "$@"
	wait_until grep -q holding client.log
	stop "$STARTED"
}

server_says() {
	"$FABSOCK" status --json "$SERVER" | jq -e --arg reason "$1" 'any(.reason == $reason and .fast_bytes == 0)'
}

@test "ends without netlink find each other" {
	serve_confined netlink
	start client "${CONFINE[@]}" netlink env LD_PRELOAD="$PRELOAD" "${CLIENT[@]}" 'heat(sock); hold()'
	wait_until grep -q holding client.log
}

@test "a server with private users and no netlink serves root, another user, and another such sandbox" {
	as_user 61001
	run_peer server '' "${CONFINE[@]}" netlink "${PRIVATE[@]}"
	is_accelerated env
	as_user 61002
	is_accelerated "${AS[@]}"
	is_accelerated "${CONFINE[@]}" netlink "${PRIVATE[@]}"
}

@test "a client with private users and an IPv6 socket is served" {
	as_user 61001
	run_peer server '' "${PRIVATE[@]}"
	as_user 61002
	PEER_ADDRESS=::ffff:127.0.0.1 is_accelerated "${PRIVATE[@]}"
}

@test "with private users, a process that holds the socket is believed whatever its user" {
	as_user 61001
	run_peer server '' "${CONFINE[@]}" netlink "${PRIVATE[@]}"
	run_peer client 'os.setuid(61002); heat(sock); hold()' env
	wait_until grep -q holding client.log
}

@test "a peer that shows no socket is not believed" {
	serve
	start client env LD_PRELOAD= "${CLIENT[@]}" "
import socket, struct, threading, time
def knock():
    ends = [(bytes(10) + bytes([255, 255, 127, 0, 0, 1]), port) for _, port in (sock.getsockname(), sock.getpeername())]
    seek = struct.pack('<BBHIQQ16s16sQHH88xI', 2, 10, 0, 0, 0, 1, ends[0][0], ends[1][0],
                       os.fstat(sock.fileno()).st_ino, ends[0][1], ends[1][1], 8)
    while True:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
            if not door.connect_ex('\0fabsock/' + ''.join(f'{host.hex()}{port:04x}' for host, port in ends)):
                door.send(seek)
            time.sleep(0.1)
threading.Thread(target=knock, daemon=True).start()
chatter(sock)"
	wait_until server_says unproven
}
