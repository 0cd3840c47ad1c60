#!/usr/bin/env bats
# fabsock off and on.

load command

kernel_carries() {
	local before
	before=$(kernel_bytes "$PORT")
	sleep 0.2
	(($(kernel_bytes "$PORT") > before))
}

kernel_rests() {
	! kernel_carries
}

@test "a loaded Redis is switched off and on 100 times, with every reply checked" {
	need redis-server
	start_preloaded redis redis-server --port "$PORT" --bind 127.0.0.1 --save ''
	local redis=$STARTED
	wait_for_port "$PORT"
	DEADLINE=$((3 * DEADLINE)) run -0 preloaded "${CLIENT[@]}" \
		"import switch_redis; switch_redis.cycle('$FABSOCK', $redis, 100, address, kernel_bytes)"
	assert_contains "$output" "checked"
	echo "$output"
	fabsock metrics "$redis" | grep ^fabsock_handbacks_total | tee handbacks
	# A process that gets no CPU for half a second leaves its bytes unread, which may come before the switch.
	awk '/"switched-off"/ { off = $2 } /"unread"/ { unread = $2 } END { exit off + unread < 400 || unread > 8 }' handbacks
}

@test "a process is switched off before it has a thread, and both ends say why" {
	serve
	fabsock off "$SERVER"
	start_preloaded client "${CLIENT[@]}" 'chatter(sock)'
	wait_until says "$STARTED" no-peer
	says "$SERVER" switched-off
	run -1 grep -x fabsock "/proc/$SERVER"/task/*/comm
	wait_until kernel_carries
	fabsock on "$SERVER"
	wait_until says "$SERVER" none
	wait_until kernel_rests
	fabsock off "$SERVER"
	wait_until says "$STARTED" peer-off
}

@test "an idle stream is handed back, and FABSOCK_REQUIRE resets nothing for the switch" {
	serve FABSOCK_REQUIRE=1
	hold 'heat(sock)' FABSOCK_REQUIRE=1
	fabsock off "$STARTED"
	fabsock status --json "$STARTED" | jq -e 'map([.path, .reason]) == [["kernel", "switched-off"]]'
	wait_until says "$SERVER" peer-off
}

@test "short connections to a known peer stay on the kernel too" {
	serve
	hold $'print("holding", flush=True)\nwhile True:\n with socket.create_connection(address) as each: exchange(each, 300)'
	upgrades() { fabsock metrics "$1" | awk '/^fabsock_upgrades_total.*"shm"/ { print $2 }'; }
	has_upgraded() { (($(upgrades "$1") > $2)); }
	local pid before
	for pid in "$SERVER" "$STARTED"; do
		wait_until has_upgraded "$pid" $(($(upgrades "$pid") + 5))
		fabsock off "$pid"
		sleep 0.2
		before=$(upgrades "$pid")
		sleep 0.4
		assert_equal "$(upgrades "$pid")" "$before"
		fabsock on "$pid"
	done
}

streams_of_workers_are() {
	fabsock status --json --port "$PORT" | jq -e --arg server "127.0.0.1:$PORT" --argjson wanted "$1" \
		'map(select(.local == $server) | .reason) == $wanted'
}

@test "workers follow their parent, whether they were forked before or after" {
	start_preloaded server python3 -c "
import os, socket
listener = socket.create_server(('127.0.0.1', $PORT))
while sock := listener.accept()[0]:
    if not os.fork():
        while data := sock.recv(65536):
            sock.sendall(data)
        os._exit(0)
    sock.close()"
	local parent=$STARTED
	wait_for_port "$PORT"
	hold 'heat(sock); chatter(sock)'
	fabsock off "$parent"
	start_preloaded second "${CLIENT[@]}" 'chatter(sock)'
	wait_until streams_of_workers_are '["switched-off", "switched-off"]'
	wait_until kernel_carries
	fabsock on "$parent"
	wait_until streams_of_workers_are '["none", "none"]'
}

@test "only a process's own user and root may switch it" {
	as_nobody
	local user=(setpriv --reuid 61001 --regid 61001 --clear-groups)
	start server "${user[@]}" "$PUBLIC/bin/fabsock" run -- python3 "$PUBLIC/peer.py" server "$PORT"
	SERVER=$STARTED
	wait_for_port "$PORT"
	hold 'heat(sock); chatter(sock)'
	run -1 "${NOBODY[@]}" "$PUBLIC/bin/fabsock" off "$SERVER"
	assert_contains "$output" "belongs to another user"
	says "$SERVER" none
	"${user[@]}" "$PUBLIC/bin/fabsock" off "$SERVER"
	says "$SERVER" switched-off
	fabsock on "$SERVER"
	wait_until says "$SERVER" none
}

@test "the switch reaches into another network namespace" {
	isolate
	serve
	hold 'heat(sock)'
	"$FABSOCK" off "$SERVER"
	says "$SERVER" switched-off
}

@test "--all switches every process that it sees" {
	local alone=(unshare -cpf --mount-proc --kill-child)
	"${alone[@]}" true || skip "no PID namespace can be made"
	# shellcheck disable=SC2016 # for the inner shell
	run -0 limited "${alone[@]}" bash -ec '
		states() { "$FABSOCK" status --processes --json | jq -j "map(.state) | join(\",\")"; }
		for _ in 1 2; do LD_PRELOAD=$PRELOAD sleep 600 & done
		until [[ $(states) == on,on ]]; do :; done
		"$FABSOCK" off --all && states && "$FABSOCK" on --all && states'
	assert_equal "$output" off,offon,on
}

@test "off says what is wrong with its arguments" {
	run -2 fabsock off
	run -2 fabsock off --all 2147483647
	run -2 fabsock on redis
	run -1 fabsock off 2147483647
	assert_contains "$output" "does not exist"
	start plain sleep 600
	run -1 fabsock off "$STARTED"
	assert_contains "$output" "does not run under fabsock"
}
