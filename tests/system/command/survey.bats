#!/usr/bin/env bats
# fabsock survey, in network and PID namespaces of each test's own, where any port is free.

load command

setup_file() {
	local build=("${CC:-cc}" -O1 -D_GNU_SOURCE -I "$SOURCE" "$SOURCE/tests/system/command/talker.c")
	cd "$BATS_FILE_TMPDIR" || return
	"${build[@]}" -o talker
	"${build[@]}" -DINLINE -o inline
	"${build[@]}" -static -o static || true
	objcopy --add-section .go.buildinfo="$PEER" inline gopher
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	cp "$BATS_FILE_TMPDIR"/* .
	need jq nsenter
	need_isolation
	limited unshare -pf --mount-proc true || skip "no PID namespace can be made"
	OUTSIDE=("${INSIDE[@]}")
	start init unshare -pf --mount-proc --kill-child sleep infinity
	INIT=$(wait_until pgrep -P "$STARTED" -x sleep)
	INSIDE+=(nsenter -t "$INIT" -p -m "--wd=$PWD")
}

teardown() {
	[[ -z ${INIT:-} ]] || kill -KILL "$INIT"
	stop_all
	rm -rf "${PUBLIC:-}"
}

# server PORT [COMMAND...]
server() {
	(($# > 1)) || set -- "$1" ./talker
	start "server-$1" "${@:2}" serve "$1"
	wait_for_port "$1"
}

# client PORT LIFE [COMMAND...]: two connections to $ADDRESS, with a pause after each request.
client() {
	local name=client-$((++CLIENTS))
	(($# > 2)) || set -- "$1" "$2" ./talker
	start "$name" "${@:3}" call "${ADDRESS:-127.0.0.1}" "$1" 2 "$2" "${PAUSE:-500}"
	wait_until grep -q connected "$name.log"
}

# surveyed FILTER EXPECTED: the filter makes these lines of the rows, in any order. A loaded machine may starve a client.
surveyed() {
	"${SURVEY[@]:-fabsock}" survey --json --seconds 0.4 >rows.json
	diff <(jq -r ".[] | $1"' | map(. // "-") | join(" ")' rows.json | sort) <(sort <<<"$2")
}

# Whether a service that moves has a gain worth naming depends on the machine's speed.
VERDICT='(.verdict | sub("computes"; "gain"))'
NAMES='map(.program) | unique | join(",") | select(. != "") // "-"'

@test "it tells lasting, brief, short and quiet connections apart" {
	local port
	for port in 1 2 3 4; do server "$port"; done
	client 1 0
	client 2 20
	client 3 2
	wait_until surveyed "[.service, .peers, .life, (.servers | $NAMES), (.clients | $NAMES), $VERDICT, .path]" \
		"*:1 namespace - talker talker gain shm
*:2 namespace 40 talker talker gain shm
*:3 namespace 4 talker talker short kernel
*:4 - - talker - quiet -"
	jq -e '.[] | select(.service == "*:1") | .open == 2 and .new_rate == 0 and (.byte_rate / .call_rate | round) == 64' rows.json
	jq -e '.[] | select(.service == "*:3") | .call_rate / .new_rate | round == 4' rows.json
}

@test "it names the obstacle at either end, and gives clients that have none a row of their own" {
	[[ -e static ]] || skip "no static program can be built"
	"${CC:-cc}" -O2 -shared -fPIC -D_GNU_SOURCE -I "$SOURCE" -DNUMBER=SYS_write "$SOURCE/tests/system/inline/calls.c" -o raw.so
	server 1 ./gopher
	server 2 ./static
	server 3 env LD_PRELOAD=./raw.so ./talker
	server 4
	for port in 1 2 3 4; do client "$port" 0; done
	client 4 20 ./gopher
	wait_until surveyed "[.service, (.clients | $NAMES), $VERDICT]" "*:1 talker go
*:2 talker static
*:3 talker inline
*:4 talker gain
*:4 gopher go"
	jq -e '.[] | select(.verdict == "inline") | (.explanation | endswith("in raw.so")) and .steps == []' rows.json
}

@test "it knows musl, and a program that its loader was asked to run" {
	local loader
	need musl-gcc
	musl-gcc "$SOURCE/tests/system/command/talker.c" -o alpine
	loader=$(ldd talker | grep -o '/\S*/ld-linux\S*')
	server 1 ./alpine
	server 2 "$loader" ./talker
	client 1 0
	client 2 0
	wait_until surveyed "[.service, $VERDICT]" $'*:1 musl\n*:2 gain'
}

@test "the lines that it gives put the service on shared memory" {
	local line before
	server 1
	PAUSE=0 client 1 0
	wait_until surveyed '[.verdict, (.steps | length), .steps[0].where]' "gain 1 the environment of talker"
	line=$(jq -r '.[0].steps[0].line' rows.json)
	run -0 fabsock survey --seconds 0.1
	assert_contains "$output" "would gain"
	assert_contains "$output" "  $line"
	stop "$STARTED"
	[[ -z $SANITIZER_RUNTIME ]] || line=LD_PRELOAD=$PRELOAD
	server 2 env "$line" ./talker
	client 2 0 env "$line" ./talker
	wait_until surveyed 'select(.service == "*:2") | [.verdict, .open, .call_rate]' "preloaded 2 0"
	before=$(kernel_bytes 2)
	fabsock status --json | jq -e 'map(.path) | unique == ["shm"]'
	assert_equal "$(kernel_bytes 2)" "$before"
}

# neighbour NAME NETWORK: a namespace at NETWORK.2. It sets $BESIDE to what runs a command there.
neighbour() {
	local INSIDE=("${OUTSIDE[@]}")
	add_host "$1"
	join_hosts "$1" isolated "$2.1/24" "$1" "$2.2/24"
	exec {NETWORK}<"/proc/${HOSTS[$1]}/ns/net"
	BESIDE=(nsenter "--net=/proc/self/fd/$NETWORK")
}

# elsewhere FUNCTION [ARGUMENT...]: calls it for the host `far`, whose processes the survey cannot see.
elsewhere() {
	within far "$@"
}

@test "it tells a container from another host, as client and as server" {
	need_hosts
	neighbour far 198.51.100
	neighbour pod 192.0.2
	server 1
	server 2
	elsewhere server 3
	ADDRESS=192.0.2.1 client 1 0 "${BESIDE[@]}" ./talker
	ADDRESS=192.0.2.1 client 2 20 "${BESIDE[@]}" ./talker
	ADDRESS=198.51.100.1 elsewhere client 1 0
	ADDRESS=198.51.100.2 client 3 0
	wait_until surveyed "[.service, .peers, (.servers | $NAMES), (.clients | $NAMES), $VERDICT]" \
		"*:1 container talker talker gain
*:1 host talker - sparse
*:2 container talker talker short
198.51.100.2:3 host - talker sparse"
}

@test "a connection through NAT to a container is one service" {
	need_hosts
	neighbour pod 192.0.2
	start server "${BESIDE[@]}" ./talker serve 80
	within pod wait_for_port 80
	limited ip route add default via 192.0.2.2
	limited nft 'add table ip t; add chain ip t c { type nat hook output priority -100; }' ||
		skip "this kernel has no NAT"
	limited nft add rule ip t c tcp dport 8080 dnat to 192.0.2.2:80
	ADDRESS=203.0.113.1 PAUSE=0 client 8080 0
	wait_until surveyed "[.service, .peers, (.clients | $NAMES), .steps[-1].line]" \
		"*:80 container talker FABSOCK_MEET=/run/fabsock"
}

@test "odd names stay text, and a damaged program is harmless" {
	local name=$'a) "\\\n\033[2J\xff (b' size
	cp talker "$name"
	cp talker damaged
	# The loader does not look at the sections.
	printf '\377%.0s' {1..8} | dd of=damaged bs=1 seek=40 conv=notrunc status=none
	printf '\377%.0s' {1..4} | dd of=damaged bs=1 seek=60 conv=notrunc status=none
	server 1 "./$name"
	PAUSE=0 client 1 0 ./damaged
	rm damaged
	wait_until surveyed '[.verdict, (.servers[0].program | @json), .kernel_share > 0]' 'gain "a) \"\\\n\u001b[2J� (b" true'
	run -0 fabsock survey --seconds 0.1
	assert_contains "$output" 'a) "\??[2J? (b'
	size=$(tr -d '[:print:]\n' <<<"$output" | wc -c)
	assert_equal "$size" 0
}

@test "a user sees only their own processes, and is told so" {
	as_nobody
	install talker "$PUBLIC"
	server 1001
	run -1 limited "${NOBODY[@]}" "$PUBLIC/bin/fabsock" survey --seconds 0.1
	assert_contains "$output" "run this as root"
	server 2002 "${NOBODY[@]}" "$PUBLIC/talker"
	client 1001 0
	client 2002 2 "${NOBODY[@]}" "$PUBLIC/talker"
	SURVEY=(limited "${NOBODY[@]}" env ${SANITIZER_RUNTIME:+LD_PRELOAD="$SANITIZER_RUNTIME"} "$PUBLIC/bin/fabsock")
	wait_until surveyed '[.service, .life, .verdict]' "*:2002 4 short"
}

@test "an empty host, and wrong arguments" {
	run -0 fabsock survey -s 0.1
	assert_equal "$output" "No TCP service was found."
	run -0 fabsock survey -js 0.1
	assert_equal "$output" "[]"
	for seconds in 0 -1 61 nan 1x ""; do
		run -2 fabsock survey --seconds "$seconds"
		assert_contains "$output" "from 0.1 to 60"
	done
	run -2 fabsock survey 1234
}

inline_is_blamed() {
	fabsock status --json --program "$1" | jq -e 'length == 2 and all(.reason == "inline" and .kernel_bytes > 0)'
}

@test "status and doctor give the true reason for a busy server that the library never sees" {
	local program
	for program in 1:gopher 2:inline; do
		server "${program%:*}" env LD_PRELOAD="$PRELOAD" "./${program#*:}"
		client "${program%:*}" 0
		wait_until inline_is_blamed "${program#*:}"
	done
	run -1 fabsock doctor --pid "$(limited pgrep -x gopher)"
	assert_contains "$output" "is a Go program"
	[[ $output != *"dynamically linked"* ]]
	run -1 fabsock doctor --pid "$(limited pgrep -x inline)"
	assert_contains "$output" "inline has system call instructions"
}
