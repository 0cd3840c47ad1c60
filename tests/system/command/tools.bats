#!/usr/bin/env bats
# fabsock status, doctor and bench.

load command

status_is() {
	fabsock status --json "$1" | jq -e "$2"
}

@test "status shows a fast stream at both ends, with its bytes" {
	serve
	hold 'heat(sock); exchange(sock, 1000)'
	run -0 fabsock status --json
	jq -e --arg server "127.0.0.1:$PORT" --argjson pid "$STARTED" '
		map(select(.local == $server or .peer == $server)) | length == 2 and
		all(.path == "shm" and .reason == "none" and .program == "python3" and .fast_bytes >= 2000000) and
		(map(select(.pid == $pid))[0] | .peer == $server and (.fast_bytes + .kernel_bytes) % 200000 == 0)' <<<"$output"
	status_is "$STARTED" ".[0].kernel_bytes == $(kernel_bytes "$PORT")"
	run -0 fabsock status "$STARTED"
	[[ ${lines[1]} =~ ^\ *$STARTED\ python3\ +127.0.0.1:[0-9]+\ +127.0.0.1:$PORT\ +shm\  ]]
}

@test "status says in words why a stream is on the kernel" {
	serve
	hold 'exchange(sock, 3); copy = sock.dup()'
	status_is "$STARTED" 'length == 1 and all(.path == "kernel" and .fast_bytes == 0 and .kernel_bytes == 6000)'
	run -0 fabsock status "$STARTED"
	assert_contains "${lines[1]}" "it has not been busy"
}

@test "status leaves out the connections of a provider" {
	serve FABSOCK_TRANSPORT=sockets
	hold 'heat(sock)' FABSOCK_TRANSPORT=sockets
	status_is "$STARTED" 'map(.path) == ["sockets"]'
}

@test "status sees into another network namespace" {
	isolate
	serve
	hold 'heat(sock)'
	"$FABSOCK" status --json "$STARTED" | jq -e '.[0] | .path == "shm" and .kernel_bytes > 0'
}

has_shown_rates() {
	jq -se 'length > 1 and any(.[][]; .send_rate > 0 and .receive_rate > 0)' watch.log
}

@test "status --watch repeats with rates, until the process ends" {
	serve
	start_preloaded client "${CLIENT[@]}" $'while True: exchange(sock, 1); time.sleep(0.01)'
	local watched=$STARTED
	wait_until status_is "$watched" 'length == 1'
	start watch "$FABSOCK" status --watch --json "$watched"
	wait_until has_shown_rates
	stop "$watched"
	wait_until has_ended "$STARTED"
}

@test "status says what is wrong with a process id" {
	run -1 fabsock status "$$"
	assert_equal "$output" "fabsock status: process $$ does not run under fabsock"
	run -1 fabsock status 2147483647
	assert_contains "$output" "does not exist"
	run -2 fabsock status redis
}

@test "another user cannot read a program's status" {
	as_nobody
	serve
	hold 'heat(sock)'
	run -1 "${NOBODY[@]}" "$PUBLIC/bin/fabsock" status
	assert_contains "$output" "there is no permission"
	[[ $output != *":$PORT "* ]]
	run -1 "${NOBODY[@]}" "$PUBLIC/bin/fabsock" status "$STARTED"
	assert_contains "$output" "belongs to another user"
}

@test "a fast stream and a report have nothing on disk that kill -9 could leave" {
	serve
	start client "$FABSOCK" run --report -- "${CLIENT[@]}" 'heat(sock); hold()'
	wait_until grep -q holding client.log
	local id
	id=$(pgrep -P "$STARTED")
	run -1 grep -vE '^(/memfd:|/SYSV|socket:|anon_inode:|pipe:|/dev/(null|zero)|/proc/)|/(client.log|bats.*)$' \
		< <(readlink "/proc/$id"/fd/* && awk '$2 ~ /w.s/ { print $6 }' "/proc/$id/maps")
	run -1 grep '/SYSV[0-9a-f]*$' "/proc/$id/maps"
}

@test "doctor passes a sound host, and names the transports" {
	fabsock keygen
	run -0 fabsock doctor
	assert_contains "$output" "On this host, busy streams would use shm"
	[[ $output =~ To\ other\ hosts,\ busy\ streams\ would\ use\ (hardware|sockets) ]]
	FABSOCK_TRANSPORT=ofi:tcp run -0 fabsock doctor
	[[ $output =~ ok\ +libfabric\ +version ]]
	FABSOCK_TRANSPORT=rxd,shm run -0 fabsock doctor localhost
	assert_contains "$output" "On this host, busy streams would use rxd"
}

@test "doctor's commands mend the problems that it finds" {
	export FABSOCK_KEY_FILE=$PWD/key FABSOCK_TRANSPORT=shm FABSOCK_SPIN=soon
	run -1 fabsock doctor
	eval "${output##*mend: }"
	fabsock keygen
	chmod 644 key
	run -1 fabsock doctor
	eval "$(sed -n '/^PROBLEM/{n;s/.*mend: //p}' <<<"$output")"
	run -0 fabsock doctor
	FABSOCK_TRANSPORT=ofi:nothing run -1 fabsock doctor
	assert_contains "$output" "mend: choose a provider from: fi_info"
}

@test "doctor says what is missing to reach another host" {
	((EUID == 0)) || skip "making an interface needs root"
	need_isolation
	limited ip link add near type veth peer far
	limited ip address add 192.0.2.1/24 dev near
	limited ip link set near up
	limited ip link set far up
	limited ip route add default via 192.0.2.254
	export FABSOCK_KEY_FILE=$PWD/key
	run -1 fabsock doctor 192.0.2.2
	assert_contains "$output" "mend: fabsock keygen"
	fabsock keygen
	run -0 fabsock doctor 192.0.2.2
	assert_contains "$output" "To 192.0.2.2, busy streams would use sockets"
	run -1 fabsock doctor 198.51.100.1
	assert_contains "$output" "mend: export FABSOCK_NETWORKS=198.51.100.1"
	FABSOCK_NETWORKS=198.51.100.1 run -0 fabsock doctor 198.51.100.1
}

has_figures() {
	grep -E "^$1( +[0-9.]+){5}" <<<"$output"
}

@test "bench measures the kernel and each usable transport" {
	run -0 fabsock bench --seconds 0.05 --transport shm,ofi:nothing,sockets
	has_figures kernel
	has_figures shm
	has_figures sockets
	assert_contains "$output" "ofi:nothing not usable: libfabric has no such provider"
	assert_contains "$output" "measuring shm"
	assert_contains "$output" "Device: lo, MTU"
	grep -E '^\| kernel +(\| +[0-9.]+ ){5}\|$' <<<"$output"
	grep -E '^\| ofi:nothing \| +no-provider \|' <<<"$output"
	# Under load, bytes may lie unread for so long that they go to the kernel, and the row must then say so.
	grep -E '^\| shm +((\| +[0-9.]+ \([0-9.]+x\) ){5}\|$|\| +partly on kernel )' <<<"$output"
}

@test "bench measures to a listener, which outlasts a stray client" {
	run -1 fabsock bench --port "$PORT" 127.0.0.1
	assert_contains "$output" 'run "fabsock bench --listen" there'
	start listener "$FABSOCK" bench --listen 127.0.0.1 --port "$PORT" --transport shm
	wait_for_port "$PORT"
	echo "GET /" >"/dev/tcp/127.0.0.1/$PORT"
	run -0 fabsock bench --seconds 0.05 --port "$PORT" --transport rxd,shm 127.0.0.1
	has_figures shm
	assert_contains "$output" "rxd        not offered"
	grep -E '^\| rxd +\| +not offered \|' <<<"$output"
	run -2 fabsock bench --seconds soon
}
