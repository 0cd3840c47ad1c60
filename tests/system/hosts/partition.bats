#!/usr/bin/env bats
# A host that is cut off, and a firewall that forgets. Each case runs on kernel TCP and on the transports side by side.

load ../../lib/helpers
load firewall

setup() {
	need_hosts
	cd "$BATS_TEST_TMPDIR" || return
	"$FABSOCK" keygen key
}

# cut_off MODE COMMAND...: runs the client, with the commands that begin and end a partition.
cut_off() {
	local nft="nsenter --preserve-credentials -n -t ${HOSTS[server]} nft"
	on client "${@:2}" "$1" "$SERVER_IP" "$PORT" \
		"$nft 'add table inet cut;
			add chain inet cut in { type filter hook input priority 0; policy drop; };
			add chain inet cut out { type filter hook output priority 0; policy drop; }'" \
		"sleep ${OUTAGE:-0}; $nft delete table inet cut"
}

# The server's firewall admits the service's SYNs, and forgets a connection after five silent seconds.
behind_firewall() {
	on server nft -f - <<-END
		table inet firewall {
			chain in {
				type filter hook input priority 0
				ct state established accept
				tcp dport $PORT tcp flags & (syn | ack) != syn drop
			}
		}
	END
	on server sh -c 'cd /proc/sys/net/netfilter && echo 0 >nf_conntrack_tcp_loose &&
		echo 5 >nf_conntrack_tcp_timeout_established'
	on client "$@" firewall "$SERVER_IP" "$PORT"
}

# between_hosts kernel|TRANSPORT FUNCTION [ARGUMENT...]: starts the server, and gives the function the client's command.
between_hosts() {
	local command=(timeout -s KILL "$DEADLINE" env)
	[[ $1 == kernel ]] || command+=(LD_PRELOAD="$PRELOAD" FABSOCK_KEY_FILE=key FABSOCK_TRANSPORT="$1")
	command+=("$BUILD/tests/system/hosts/partition")
	hosts_up -Ur
	within server start "$1" "${command[@]}" serve "$SERVER_IP" "$PORT"
	wait_until server_listens
	"${@:2}" "${command[@]}"
}

everywhere() {
	local path status=0
	local -A runs
	for path in kernel sockets rxd; do
		between_hosts "$path" "$@" >"$path.out" 2>&1 3>&- &
		runs[$path]=$!
	done
	for path in "${!runs[@]}"; do
		wait "${runs[$path]}" || fail "on $path: $(<"$path.out")" || status=1
	done
	return $status
}

@test "no call waits for a host that is cut off, and the stream is whole when it is back" {
	# Long enough for the server to give its trunk up.
	OUTAGE=1 everywhere cut_off ways-out
}

@test "TCP_USER_TIMEOUT and keep-alive fire on time" {
	everywhere cut_off timeouts
}

@test "a stateful firewall remembers the anchor, and the program's keep-alive is its own" {
	unshare -Urn test -w /proc/sys/net/netfilter/nf_conntrack_tcp_loose || skip "conntrack cannot be set here"
	everywhere behind_firewall
}
