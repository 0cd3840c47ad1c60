#!/usr/bin/env bats
# Changing the keys of running processes on two hosts.

load command

# Makes one more connection for each line of the file `orders`, and keeps them all busy.
ON_ORDER='
streams = []
while True:
    if len(streams) < len(open("orders").readlines()):
        streams.append(socket.create_connection(address) if streams else sock)
        print(streams[-1].getsockname()[1], flush=True)
    for each in streams:
        exchange(each, 50)
    time.sleep(0.01)'

newest_is() {
	local ports
	mapfile -t ports <client.log
	((${#ports[@]} == $(wc -l <orders))) &&
		"$FABSOCK" status --json --port "${ports[-1]}" "$SERVER" | jq -e --arg wanted "$1" 'any(.path + " " + .reason == $wanted)'
}

# next_stream_is 'PATH REASON', at the server. A change of keys has a second to take effect.
next_stream_is() {
	sleep 1
	echo >>orders
	wait_until newest_is "$1"
}

@test "keys are rotated, and a removed one stops upgrades on a channel that is open" {
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	fabsock keygen new
	cp -p key old
	install -m 440 old client.key
	touch orders
	start_preloaded client FABSOCK_KEY_FILE=client.key "${CLIENT[@]}" "$ON_ORDER"
	next_stream_is 'sockets none'
	cp new key
	next_stream_is 'kernel wrong-key'
	cat new >>client.key
	next_stream_is 'sockets none'
	rm key
	next_stream_is 'kernel no-key'
	local before
	before=$("$FABSOCK" status --json "$SERVER" | jq 'min_by(-.age) | select(.path == "sockets") | .kernel_bytes')
	sleep 0.5
	"$FABSOCK" status --json "$SERVER" | jq -e "min_by(-.age) | .kernel_bytes == $before and .send_rate > 0"
}

@test "a server with two keys serves a client of either" {
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	cp -p key first
	fabsock keygen second
	cat second >>key
	for key in first second; do
		hold 'heat(sock)' FABSOCK_KEY_FILE=$key
		stop "$STARTED"
	done
}

@test "a process that gives up root loses root's key, until its group may read the file" {
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	as_nobody
	install -m 600 key "$PUBLIC/key"
	install -m 644 /dev/null "$PUBLIC/orders"
	ln -s "$PUBLIC/orders" orders
	start_preloaded client FABSOCK_KEY_FILE="$PUBLIC/key" "${CLIENT[@]}" \
		"import encodings.idna; os.chdir('$PUBLIC'); os.setgid(61001); os.setuid(61001)$ON_ORDER"
	echo >>orders
	wait_until says "$STARTED" unreadable-key
	chgrp 61001 "$PUBLIC/key"
	chmod 440 "$PUBLIC/key"
	sleep 1
	echo >>orders
	# Each of these comes after the handshake. That user may be unable to reach the provider in the build's folder.
	wait_until says "$STARTED" 'no-libfabric|no-provider|none'
}
