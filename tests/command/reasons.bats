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
	wait_until grep -qF "$words" client.log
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
@test "port" { shows port 'chatter(sock)' FABSOCK_PORTS="!$PORT"; }
@test "network" { shows network 'chatter(sock)' FABSOCK_NETWORKS=192.0.2.0/24; }
@test "no-transport" { shows no-transport 'chatter(sock)' FABSOCK_TRANSPORT=ofi:tcp; }
@test "memory" { shows memory 'chatter(sock)' FABSOCK_MEMORY=4K; }
@test "idle" { shows idle 'heat(sock); hold()' FABSOCK_IDLE=1; }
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
@test "peer-broken" { traces peer-broken 'heat(sock); scribble_on_rings(); chatter(sock)'; }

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
	serve FABSOCK_TRANSPORT=sockets
	shows no-libfabric 'chatter(sock)' FABSOCK_TRANSPORT=sockets "$(broken_library libfabric.so.1)"
}

@test "no-provider" {
	serve FABSOCK_TRANSPORT=ofi:nothing
	shows no-provider 'chatter(sock)' FABSOCK_TRANSPORT=ofi:nothing
}

@test "link-failed" {
	need nft
	serve_on_another_host
	limited nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };
		add rule inet t c udp dport 27000-27009 drop'
	shows link-failed 'chatter(sock)' FABSOCK_TRANSPORT=rxd FABSOCK_SIDE_PORTS=27000-27009
}

@test "no-key, bad-key, open-key, wrong-key, no-libsodium and side-port" {
	serve_on_another_host
	shows no-key 'chatter(sock)' FABSOCK_KEY_FILE=missing
	install -m 600 "$PEER" damaged
	shows bad-key 'chatter(sock)' FABSOCK_KEY_FILE=damaged
	install -m 644 key open
	shows open-key 'chatter(sock)' FABSOCK_KEY_FILE=open
	fabsock keygen other
	shows wrong-key 'chatter(sock)' FABSOCK_KEY_FILE=other
	shows side-port 'udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(sock.getsockname()); chatter(sock)'
	shows no-libsodium 'chatter(sock)' "$(broken_library libsodium.so{,.23,.26})"
}

@test "no reason lacks a test" {
	# memlock needs an RDMA device, so the guest's tests provoke it; sandbox.bats has unproven.
	assert_equal "$(grep -oP '^\s*(@test "\S+" { )?(shows|traces|reports|wait_until reason_is) \K[a-z-]+' "$BATS_TEST_FILENAME" |
		cat - <(printf '%s\n' none memlock unproven) | sort -u)" \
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
