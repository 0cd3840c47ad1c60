#!/usr/bin/env bats
# Provokes each reason for staying on kernel TCP, and sees it reported.

load command

reason_is() {
	local found
	found=$("$FABSOCK" status --json "$STARTED" | jq -r '.[0] | .path + " " + .reason')
	echo "$found"
	[[ $found == "kernel $1" ]]
}

# shows REASON CODE [NAME=VALUE...]: a client runs the code, and `fabsock status` comes to give the reason.
shows() {
	[[ ${SERVER:-} ]] || serve
	start_preloaded client FABSOCK_LOG=1 "${@:3}" "${CLIENT[@]}" "from provoke import *; $2"
	wait_until reason_is "$1"
}

# traces REASON CODE [NAME=VALUE...]: for a reason that lasts only a moment, or leaves no status to read.
traces() {
	local words
	words=$(grep -oP "\"$1\", \"\\K[^\"]+" "$SOURCE/rstream/base/reason.h")
	[[ ${SERVER:-} ]] || serve
	start_preloaded client FABSOCK_LOG=1 "${@:3}" "${CLIENT[@]}" "from provoke import *; $2"
	wait_until grep -qF "$words" "${TRACE:-client.log}"
}

# reports REASON CODE: the client runs the code and ends, and the report gives the reason.
reports() {
	[[ ${SERVER:-} ]] || serve
	run -0 fabsock run --report -- "${CLIENT[@]}" "from provoke import *; $2"
	assert_contains "$output" " 1 $1: "
}

# broken_library FILE...: prints a setting under which the library cannot be loaded.
broken_library() {
	touch "$@"
	echo "LD_LIBRARY_PATH=$PWD"
}

@test "not-busy" { shows not-busy 'exchange(sock, 3); hold()'; }
@test "upgrading" { traces upgrading 'heat(sock)'; }
@test "settings" { shows settings 'chatter(sock)' FABSOCK_SPIN=soon; }
@test "port" { shows port 'chatter(sock)' FABSOCK_PORTS="!$PORT"; }
@test "network" { shows network 'chatter(sock)' FABSOCK_NETWORKS=192.0.2.0/24; }
@test "no-transport" { shows no-transport 'chatter(sock)' FABSOCK_TRANSPORT=ofi:tcp; }
@test "memory" { shows memory 'chatter(sock)' FABSOCK_MEMORY=4K; }
@test "idle" { shows idle 'heat(sock); hold()' FABSOCK_IDLE=1; }
@test "unread" { shows unread 'heat(sock); sock.send(b"x"); hold()'; }
@test "unread takes its half second on each of a stream's links" {
	ON_ACCEPT='while data := sock.recv(65536): sock.sendall(b"x" * data.count(b"?"))' serve
	preloaded "${CLIENT[@]}" 'assert max([time_unread(sock) for _ in range(3)][1:]) > 0.4'
}
@test "cut" { shows cut 'heat(sock); ignore_packets(sock); hold()'; }
@test "inline" {
	"${CC:-cc}" -O2 -shared -fPIC -D_GNU_SOURCE -I "$SOURCE" -DNUMBER=SYS_write "$SOURCE/tests/system/inline/calls.c" -o calls.so
	shows inline 'heat(sock); ctypes.CDLL("./calls.so"); chatter(sock)'
}
@test "requested" { need_hooks && traces requested 'chatter(sock)' FABSOCK_TEST_CHURN=1000; }
@test "descriptors" { reports descriptors 'use_up_descriptors(); exchange(sock, 1000)'; }
@test "no-thread" { reports no-thread 'forbid_threads(); exchange(sock, 1000)'; }
@test "privileges" { traces privileges 'heat(sock); libc.unshare(0); hold()'; }
@test "seccomp" { shows seccomp 'heat(sock); install_seccomp_filter(); chatter(sock)'; }
@test "direct" { shows direct 'heat(sock); open_namespace(); chatter(sock)'; }
@test "shared" { shows shared 'heat(sock); in_child(lambda: (exchange(sock, 1), hold()))'; }
@test "exec" { shows exec 'heat(sock); spawn_heir(sock); chatter(sock)'; }
@test "passed" { shows passed 'heat(sock); pass_on(sock); chatter(sock)'; }
@test "stdio" { shows stdio 'heat(sock); libc.fdopen(sock.fileno(), b"r"); chatter(sock)'; }
@test "async-io" { shows async-io 'heat(sock); start_aio(sock); chatter(sock)'; }
@test "epoll" { shows epoll 'heat(sock); nest_epoll(sock); chatter(sock)'; }
@test "feature" { shows feature 'heat(sock); sock.send(b"!", socket.MSG_OOB); chatter(sock)'; }
@test "closed" { shows closed 'heat(sock); sock.shutdown(socket.SHUT_RD); hold()'; }
@test "slow-reader" { traces slow-reader 'heat(sock); fill(sock)'; }

@test "short of descriptors, a server keeps one for each peer, and can still prove new streams" {
	# The library may have 32, of which it needs some for itself.
	serve prlimit --nofile=256
	hold 'import provoke; provoke.crowd(sock, heat, 18)' prlimit --nofile=128
	fabsock status --json "$SERVER" | jq -e 'map(select(.path == "shm")) | length == 36'
}

@test "peer-broken" {
	# Either end may be the first to see the damage, so both write to one trace.
	serve FABSOCK_LOG_FILE="$PWD/trace"
	TRACE=trace
	traces peer-broken 'heat(sock); scribble_on_rings(); chatter(sock)' FABSOCK_LOG_FILE="$PWD/trace"
}

@test "no-peer" {
	serve LD_PRELOAD=
	shows no-peer 'chatter(sock)'
}

@test "version" {
	ON_ACCEPT='import provoke; provoke.answer_as_a_later_version(sock)' serve LD_PRELOAD=
	shows version 'chatter(sock)'
}

@test "stranger" {
	((EUID == 0)) || skip "changing the user needs root"
	ON_ACCEPT='os.setuid(1)' serve
	shows stranger 'chatter(sock)'
}

@test "peer-left" {
	ON_ACCEPT='import provoke; threading.Timer(1, provoke.pass_on, [sock]).start()' serve
	traces peer-left 'chatter(sock)'
}

@test "peer-died" {
	serve
	hold 'heat(sock)'
	kill -KILL "$SERVER"
	wait_until reason_is peer-died
}

@test "no-libfabric" {
	serve FABSOCK_TRANSPORT=ofi:tcp
	shows no-libfabric 'chatter(sock)' FABSOCK_TRANSPORT=ofi:tcp "$(broken_library libfabric.so.1)"
}

@test "no-provider" {
	serve FABSOCK_TRANSPORT=ofi:nothing
	shows no-provider 'chatter(sock)' FABSOCK_TRANSPORT=ofi:nothing
}

@test "link-failed" {
	need nft
	export FABSOCK_SIDE_PORTS=27000-27009
	serve_on_another_host
	limited nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };
		add rule inet t c udp sport 27000-27009 drop'
	shows link-failed 'chatter(sock)' FABSOCK_TRANSPORT=rxd
}

@test "no-key, bad-key, open-key, wrong-key and no-libsodium" {
	serve_on_another_host
	shows no-key 'chatter(sock)' FABSOCK_KEY_FILE=missing
	install -m 600 "$PEER" damaged
	shows bad-key 'chatter(sock)' FABSOCK_KEY_FILE=damaged
	install -m 644 key open
	shows open-key 'chatter(sock)' FABSOCK_KEY_FILE=open
	fabsock keygen other
	shows wrong-key 'chatter(sock)' FABSOCK_KEY_FILE=other
	shows no-libsodium 'chatter(sock)' "$(broken_library libsodium.so{,.23,.26})"
}

@test "switched-off and peer-off" {
	serve
	hold 'heat(sock); chatter(sock)'
	fabsock off "$SERVER"
	wait_until reason_is peer-off
	STARTED=$SERVER
	wait_until reason_is switched-off
}

@test "a stream on sockets has nothing to explain for want of an RDMA device" {
	export FABSOCK_TRANSPORT=hardware,sockets
	serve
	hold 'heat(sock)'
	fabsock status --json "$SERVER" "$STARTED" | jq -e 'map(.reason) == ["none", "none"]'
}

# confined_client RESTRICTIONS [WRAPPER...]
confined_client() {
	start client "${@:2}" "${CONFINE[@]}" "$1" env LD_PRELOAD="$PRELOAD" "${CLIENT[@]}" 'chatter(sock)'
}

@test "sandbox" {
	serve
	for restriction in unix eventfd memfd; do
		confined_client "$restriction"
		wait_until reason_is sandbox
	done
	FABSOCK_LOG=1 confined_client memfd
	wait_until reason_is sandbox
	sleep 0.5
	run -1 grep -E 'RLIMIT_NOFILE|FABSOCK_MEMORY' client.log
}

@test "no-diag" {
	unshare -m true || skip "no mount namespace can be made"
	serve
	# shellcheck disable=SC2016 # for the inner shell
	confined_client netlink unshare -m sh -c 'mount -t tmpfs none /proc && exec "$@"' sh
	wait_until reason_is no-diag
}

@test "no-netlink, key-owner and unreadable-key" {
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	confined_client netlink
	wait_until reason_is no-netlink
	install -m 600 -o nobody key foreign
	shows key-owner 'chatter(sock)' FABSOCK_KEY_FILE=foreign
	shows unreadable-key 'chatter(sock)' FABSOCK_KEY_FILE=foreign setpriv --bounding-set -all --inh-caps -all
}

# translate RULE: for what leaves the client.
translate() {
	limited nft "add table ip t; add chain ip t c { type nat hook output priority -100; }; add rule ip t c $1" ||
		skip "this kernel has no NAT"
}

both_ends_blame_nat() {
	start_preloaded client python3 "$PEER" client 1 'chatter(sock)'
	wait_until reason_is nat
	wait_until says "$SERVER" nat
}

@test "nat on this host" {
	need nft
	need_isolation
	serve
	translate "tcp dport 1 redirect to :$PORT"
	limited nft 'add chain ip t p { type nat hook postrouting priority 100; }; add rule ip t p ct status dnat snat to 127.0.0.2'
	both_ends_blame_nat
}

@test "nat on the way to another host" {
	need nft
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	translate "tcp dport 1 dnat to 192.0.2.1:$PORT"
	both_ends_blame_nat
}

@test "nat at a router that lends the client its address" {
	need nft
	export FABSOCK_TRANSPORT=sockets
	serve_on_another_host
	add_host inner
	join_hosts inner client 198.51.100.1/24 inner 198.51.100.2/24
	on client sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
	on client nft 'add table ip t; add chain ip t c { type nat hook postrouting priority 100; };
		add rule ip t c oif wire masquerade' || skip "this kernel has no NAT"
	enter inner
	limited ip route add default via 198.51.100.1
	hold 'chatter(sock)'
	wait_until says "$SERVER" nat
}

@test "no reason lacks a test" {
	# The suites that have an RDMA device, gVisor, user namespaces, two hosts, containers and the governor provoke these.
	local elsewhere=(none counters memlock unproven bulk sparse far unbatched meet-folder not-met no-proof wrong-proof
		side-port route proxy)
	# And those of --rewrite.
	elsewhere+=(no-rewriter unsafe-site go-version sealed-code)
	assert_equal "$(grep -oP '^\s*(@test "\S+" { )?(need_hooks && )?(shows|traces|reports|wait_until reason_is) \K[a-z-]+' "$BATS_TEST_FILENAME" |
		cat - <(printf '%s\n' "${elsewhere[@]}") | sort -u)" \
		"$(grep -oP 'X\([A-Z_]+, "\K[^"]+' "$SOURCE/rstream/base/reason.h" | sort)"
}

@test "without /proc a program works" {
	unshare -m true || skip "no mount namespace can be made"
	serve
	# shellcheck disable=SC2016 # for the inner shell
	run -0 limited unshare -m sh -c 'mount -t tmpfs none /proc && exec "$@"' sh \
		"$FABSOCK" run --report -- "${CLIENT[@]}" 'exchange(sock, 3000)'
	assert_contains "$output" "1 stream"
}
