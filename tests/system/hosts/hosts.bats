#!/usr/bin/env bats
# Streams between two network namespaces. The firewall's counters prove which path carried the bytes.

load ../../lib/helpers
load firewall

MB=$((1 << 20))
GB=$((1 << 30))
# The resets themselves must get through.
RESET=(tcp flags '& rst == 0' reject with tcp reset)

setup() {
	export DEADLINE=$((2 * DEADLINE))
	need_hosts
	cd "$BATS_TEST_TMPDIR" || return
	hosts_up -Ur
	hosts_count
	"$FABSOCK" keygen server.key
	cp server.key client.key
	declare -gA SETTINGS=() PROCESS=()
	# The default list, but named: otherwise bulk would stay on the kernel.
	NAMED=(FABSOCK_TRANSPORT="shm,hardware,sockets,rxd")
	WRAPPER=()
	ADDRESS=$SERVER_IP SENDER=client RECEIVER=server
}

teardown() {
	stop_all
	cat ./*.trace 2>/dev/null || true
}

both_set() {
	SETTINGS[server]+=" $*" SETTINGS[client]+=" $*"
}

# start_on HOST COMMAND...
start_on() {
	local settings
	read -ra settings <<<"${SETTINGS[$1]:-}"
	within "$1" start "$1" \
		"${WRAPPER[@]}" env LD_PRELOAD="$PRELOAD" FABSOCK_KEY_FILE="$1.key" FABSOCK_LOG_FILE="$1.trace" \
		"${NAMED[@]}" "${settings[@]}" "${@:2}"
	PROCESS[$1]=$STARTED
}

# start_traffic HOST listen|connect BYTES
start_traffic() {
	local action=(receive)
	[[ $1 == "$RECEIVER" ]] || action=(send "$3" gate)
	start_on "$1" "$BUILD/tests/system/hosts/traffic" "$2" "$ADDRESS" "$PORT" "${action[@]}"
}

# begin BYTES: starts a transfer of at least that much, which goes on until `finish`.
begin() {
	start_traffic server listen "$1"
	wait_until server_listens
	start_traffic client connect "$1"
}

finish() {
	touch gate
	wait_until has_ended "${PROCESS[$RECEIVER]}"
	wait_until has_ended "${PROCESS[$SENDER]}"
	[[ $(<"$SENDER.log") =~ ^[0-9]+\ [0-9a-f]{32}$ ]]
	assert_equal "$(<"$RECEIVER.log")" "$(<"$SENDER.log")"
}

has_counted() {
	(($(counted "$RECEIVER" "$1") >= $2))
}

# flows_on COUNTER [BYTES]: waits until that much more has come that way.
flows_on() {
	wait_until has_counted "$1" $(($(counted "$RECEIVER" "$1") + ${2:-8 * MB}))
}

status_has() {
	[[ $(on "$1" "$FABSOCK" status --json "${PROCESS[$1]}") == *"$2"* ]]
}

# says HOST path|reason VALUE
says() {
	wait_until status_has "$1" "\"$2\": \"$3\"" || { on "$1" "$FABSOCK" status; false; }
}

# runs_on TRANSPORT COUNTER [BYTES]: that much comes over the transport, and next to nothing over the anchor meanwhile.
runs_on() {
	local before
	says server path "$1"
	says client path "$1"
	flows_on "$2"
	before=$(counted "$RECEIVER" anchor)
	flows_on "$2" "${3:-32 * MB}"
	assert_below $(($(counted "$RECEIVER" anchor) - before)) $(((${3:-32 * MB}) / 4))
}

# stays_on_kernel [SERVER'S REASON] [CLIENT'S REASON]
stays_on_kernel() {
	begin $((16 * MB))
	[[ -z $1 ]] || says server reason "$1"
	[[ -z $2 ]] || says client reason "$2"
	flows_on anchor
	finish
	assert_below $(($(counted server tcp_side) + $(counted server udp_side))) 65536
}

# The whole gigabyte is to take the fast path, however long that needs to come up.
upgrade_first() {
	both_set FABSOCK_UPGRADE_AFTER=0 FABSOCK_UPGRADE_WAIT=60000
}

@test "1 GB moves on the default transport" {
	upgrade_first
	begin $GB
	runs_on sockets tcp_side
	finish
	assert_below $((GB * 3 / 4)) "$(counted server tcp_side)"
}

@test "1 GB moves on rxd when 5% of the packets are lost" {
	upgrade_first
	both_set FABSOCK_TRANSPORT=rxd
	# Otherwise the veth pair would pass, and the rule drop, whole batches of datagrams.
	on client ip link set wire gso_max_segs 1
	fault meta l4proto udp numgen random mod 100 '<' 5 drop
	begin $GB
	says server path rxd
	finish
	assert_below $((GB * 3 / 4)) "$(counted server udp_side)"
}

@test "1 GB arrives when UDP is cut, over the anchor and then the next transport" {
	both_set FABSOCK_TRANSPORT=rxd,sockets
	begin $GB
	runs_on rxd udp_side
	fault meta l4proto udp drop
	flows_on anchor $MB
	runs_on sockets tcp_side
	finish
}

@test "1 GB arrives when the provider's connection is reset, over the anchor and then the next transport" {
	begin $GB
	runs_on sockets tcp_side
	fault_on_link "${RESET[@]}"
	before=$(grep -c 'on sockets' client.trace)
	runs_on rxd udp_side
	# The writer must not take its broken trunk for a slow reader, and return to it again and again.
	assert_below "$(grep -c 'on sockets' client.trace)" $((before + 2))
	finish
}

@test "a stream goes on when its only link falls silent" {
	both_set FABSOCK_TRANSPORT=rxd
	SENDER=server RECEIVER=client
	begin $MB
	runs_on rxd udp_side
	fault meta l4proto udp drop
	flows_on anchor
	says server path kernel
	finish
}

@test "a stream whose link falls silent takes the next transport" {
	begin $MB
	runs_on sockets tcp_side
	# New connections to the provider's listener must fail too.
	read -r server_port _ < <(link_ports)
	fault tcp dport "$server_port" drop
	fault tcp sport "$server_port" drop
	runs_on rxd udp_side
	finish
}

# cut_all_but_anchor VERDICT...
cut_all_but_anchor() {
	fault tcp dport "$PORT" accept
	fault tcp sport "$PORT" accept
	fault meta l4proto tcp "$@"
}

@test "a stream waits out the silence of both its link and its control channel" {
	begin $MB
	runs_on sockets tcp_side
	before=$(counted server anchor)
	cut_all_but_anchor drop
	# The writer replays, but the reader cannot hear from which offset.
	wait_until has_counted anchor $((before + 4096))
	on server nft flush chain inet test faults
	on client nft flush chain inet test faults
	flows_on anchor $MB
	finish
}

@test "a reset of both link and control channel never gives a clean end with bytes missing" {
	begin $MB
	runs_on sockets tcp_side
	cut_all_but_anchor "${RESET[@]}"
	touch gate
	wait_until has_ended "${PROCESS[server]}"
	wait_until has_ended "${PROCESS[client]}"
	grep -q 'Connection reset by peer' server.log || finish
}

# late HOST: that end counts as busy only after some seconds of the sender's trickle.
late() {
	SETTINGS[$1]=FABSOCK_UPGRADE_AFTER=12000
	begin $MB
	runs_on sockets tcp_side
	finish
	assert_below $((64 * MB)) "$(counted server anchor)"
}

@test "the server may be busy seconds after the client" {
	late server
}

@test "the client may be busy seconds after the server" {
	late client
}

streams_are_on_sockets() {
	(($(on server "$FABSOCK" status --json "${PROCESS[server]}" | grep -o '"path": "sockets"' | wc -l) == $1))
}

has_side_connections() {
	(($(on server ss -Htn state established "sport != :$PORT" | wc -l) == $1))
}

@test "forty streams between two processes share one control channel and one trunk" {
	need iperf3
	# After this many calls, all the streams become busy at about the same time.
	both_set FABSOCK_UPGRADE_AFTER=32
	start_on server iperf3 -s -B "$ADDRESS" -p "$PORT"
	wait_until server_listens
	start_on client iperf3 -c "$ADDRESS" -p "$PORT" -P 40 -l 1K -b 5M -t 1000
	wait_until streams_are_on_sockets 40
	# The trunk has a connection for each direction.
	wait_until has_side_connections 3 || { on server ss -tn "sport != :$PORT"; false; }
}

@test "bulk stays on the kernel unless a transport is named" {
	NAMED=()
	stays_on_kernel "" bulk
}

# converse MODEL CONNECTIONS REPLY_BYTES GAP_MICROSECONDS LIFETIME: requests and replies, with default settings.
converse() {
	NAMED=()
	start_on server "$BUILD/bench/rpcbench" serve "$ADDRESS:$PORT" epoll
	wait_until server_listens
	start_on client "$BUILD/bench/rpcbench" load "$ADDRESS:$PORT" "$@" 1000 1
}

@test "a request every millisecond stays on the kernel" {
	converse pool 1 64 1000 0
	says client reason sparse
	flows_on anchor 200000
	assert_below "$(counted server tcp_side)" $(($(counted server anchor) / 4))
}

# The client reads byte by byte, so that its calls are dense on any machine. The server sleeps through each pause.
@test "a server that sleeps for every message sends the stream back to the kernel" {
	need python3
	NAMED=() SETTINGS[server]=FABSOCK_SPIN=0
	start_on server "$BUILD/bench/rpcbench" serve "$ADDRESS:$PORT" epoll
	wait_until server_listens
	start_on client python3 -c '
import itertools, socket, struct, sys, time
sock = socket.create_connection(sys.argv[1:])
for serial in itertools.count(1):
    sock.sendall(struct.pack("=QQ48x", serial, 256))
    reply = b"".join(sock.recv(1) for _ in range(256))
    assert reply[:8] == struct.pack("=Q", serial) and reply[-1] == serial % 256
    time.sleep(0.0001)' "$ADDRESS" "$PORT"
	wait_until grep -q "on sockets" client.trace
	says client reason unbatched
	says server reason unbatched
	flows_on anchor 100000
}

@test "connections that end soon after they grow busy stop paying for upgrades" {
	converse epoll 4 64 0 100
	flows_on anchor $((2 * MB))
	before=$(counted server tcp_side)
	flows_on anchor $((2 * MB))
	assert_below $(($(counted server tcp_side) - before)) 16384
}

@test "many such connections at once move early" {
	converse epoll 32 64 0 200
	flows_on tcp_side $((4 * MB))
	local side anchor
	side=$(counted server tcp_side) anchor=$(counted server anchor)
	flows_on tcp_side $((4 * MB))
	assert_below $(($(counted server anchor) - anchor)) $(($(counted server tcp_side) - side))
}

# Gives the server a second address, a round trip of 1 ms away.
lengthen_path() {
	[[ -w /dev/net/tun ]] || skip "no TUN device can be made"
	ADDRESS=198.51.100.1
	within server start wire "$BUILD/bench/wire" near far 500
	wait_until test -s wire.log
	on server ip link set far netns "${HOSTS[client]}"
	on server sh -c "ip address add $ADDRESS/24 dev near && ip link set near txqueuelen 9000 up"
	on client sh -c "ip address add 198.51.100.2/24 dev far && ip link set far txqueuelen 9000 up"
}

@test "a long path stays on the kernel" {
	lengthen_path
	converse epoll 32 64 0 0
	says client reason far
}

@test "a named transport carries bulk over a long path" {
	lengthen_path
	begin $((64 * MB))
	runs_on sockets tcp_side
	finish
}

@test "many small requests take the trunk with default settings" {
	converse epoll 32 64 0 0
	says client path sockets
	flows_on tcp_side $MB
}

# Gives both hosts a NIC for `hardware`, played by the strict provider.
add_nics() {
	# shellcheck disable=SC2016 # for the inner shell
	WRAPPER=(unshare -m sh -c 'mount -t tmpfs none /sys/class && mkdir -p /sys/class/cxi/cxi0 && exec "$@"' -)
	on server "${WRAPPER[@]}" true || skip "no mount namespace can be made"
	both_set FI_PROVIDER_PATH="$BUILD/tests/system/rdm/.libs" STRICT_NAME=cxi STRICT_FILES=1 "$@"
}

@test "a NIC takes requests that are too sparse for a bundled transport" {
	add_nics
	converse pool 1 64 1000 0
	says client path hardware
}

@test "bulk tries a NIC, and leaves it if the kernel was faster" {
	NAMED=()
	add_nics STRICT_SLOW=1 FABSOCK_ENCRYPT=off
	begin $((16 * MB))
	wait_until grep -q hardware client.trace
	says client reason bulk
	flows_on anchor
	finish
}

@test "a named ofi:tcp carries plain bulk over a long path" {
	NAMED=(FABSOCK_TRANSPORT=ofi:tcp FABSOCK_ENCRYPT=off)
	lengthen_path
	begin $((64 * MB))
	runs_on ofi:tcp tcp_side
	finish
}

@test "1 GB moves to a peer without the library" {
	SETTINGS[server]=LD_PRELOAD=
	begin $GB
	says client reason no-peer
	finish
	assert_below $GB "$(counted server anchor)"
}

@test "1 GB moves to a peer without the key" {
	rm server.key
	begin $GB
	says server reason no-key
	says client reason no-peer
	finish
	assert_below $GB "$(counted server anchor)"
}

@test "a client without the library is served" {
	SETTINGS[client]=LD_PRELOAD=
	stays_on_kernel no-peer ""
}

@test "both ends say when their keys differ" {
	rm client.key
	"$FABSOCK" keygen client.key
	stays_on_kernel wrong-key wrong-key
}

@test "a key that others can read, or a damaged one, is not used" {
	chmod 644 server.key
	truncate -s 50 client.key
	stays_on_kernel open-key bad-key
}

@test "a key that was copied with CRLF and trailing blanks works, from server to client" {
	sed -i 's/$/  \r/' client.key
	SENDER=server RECEIVER=client
	begin $MB
	runs_on sockets tcp_side
	finish
}

@test "FABSOCK_NETWORKS and FABSOCK_PORTS rule streams out" {
	SETTINGS=([server]=FABSOCK_NETWORKS=198.51.100.0/24 [client]="FABSOCK_PORTS=1-65535,!$PORT")
	stays_on_kernel network port
}

# Puts the server's address behind a gateway, as the client sees it.
route_to_server() {
	ADDRESS=198.51.100.1
	on server ip address add $ADDRESS/32 dev lo
	on client ip route add 198.51.100.0/24 via "$SERVER_IP"
}

@test "a peer behind a router is not tried by default" {
	route_to_server
	stays_on_kernel no-peer network
}

@test "a peer behind a router is tried when FABSOCK_NETWORKS and FABSOCK_PORTS include it" {
	route_to_server
	both_set FABSOCK_NETWORKS=198.51.100.0/24,192.0.2.0/24 FABSOCK_PORTS=80,4000-6000
	begin $MB
	runs_on sockets tcp_side
	finish
}

add_ipv6() {
	on server ip address add "$1::1/64" dev wire nodad || skip "this kernel has no IPv6"
	on client ip address add "$1::2/64" dev wire nodad
}

@test "IPv6 streams are accelerated" {
	add_ipv6 2001:db8
	ADDRESS=2001:db8::1
	begin $MB
	runs_on sockets tcp_side
	finish
}

@test "link-local IPv6 streams are accelerated, on rxd" {
	add_ipv6 fe80
	both_set FABSOCK_TRANSPORT=rxd
	ADDRESS=fe80::1%wire
	begin $MB
	runs_on rxd udp_side
	finish
}

@test "ends whose lists differ agree on the transport that both have" {
	SETTINGS=([server]="FABSOCK_TRANSPORT=shm,hardware,rxd" [client]="FABSOCK_TRANSPORT=hardware,sockets,rxd")
	begin $MB
	runs_on rxd udp_side
	finish
}

@test "ends with no transport in common say so" {
	SETTINGS=([server]=FABSOCK_TRANSPORT=rxd [client]=FABSOCK_TRANSPORT=sockets)
	stays_on_kernel no-transport no-transport
}

# The rule of docs/hosts.md, and nothing else.
close_firewalls() {
	both_set FABSOCK_SIDE_PORTS=27000-27009
	fault ct state established accept || skip "this kernel has no connection tracking"
	on server nft add rule inet test faults meta l4proto '{ tcp, udp }' th dport 27000-27009 accept
	on server nft add rule inet test faults tcp dport "$PORT" accept
	fault drop
}

@test "one rule at the server gets both transports through a firewall" {
	close_firewalls
	begin $MB
	runs_on sockets tcp_side
	assert_equal "$(on client ss -Hltn)" ""
	read -r server_port _ < <(link_ports)
	on server nft insert rule inet test faults tcp dport "$server_port" reject with tcp reset
	runs_on rxd udp_side
	finish
}

@test "a server sends a client without the library nothing" {
	SETTINGS[client]=LD_PRELOAD=
	stays_on_kernel no-peer ""
	assert_equal "$(counted client tcp_side) $(counted client udp_side)" "0 0"
}

@test "a server with no free side port says so" {
	both_set FABSOCK_SIDE_PORTS="$PORT"
	stays_on_kernel side-port no-peer
}

# A second wire, which only table 9 uses.
add_other_route() {
	join_hosts other server 198.51.100.1/30 client 198.51.100.2/30
	on server ip route add "$CLIENT_IP" via 198.51.100.2 table 9
	on client ip route add "$SERVER_IP" via 198.51.100.1 table 9 src "$CLIENT_IP"
	on server sysctl -qw net.ipv4.conf.{all,wire,other}.rp_filter=0
	on client sysctl -qw net.ipv4.conf.{all,wire,other}.rp_filter=0
}

# rule HOST SELECTOR...
rule() {
	on "$1" ip rule add "${@:2}" table 9 || skip "this kernel has no policy routing"
}

@test "a rule for the service's port keeps a stream on the kernel" {
	add_other_route
	rule server ipproto tcp sport "$PORT"
	stays_on_kernel route no-peer
}

@test "so does a rule for a few of the side ports" {
	add_other_route
	rule client dport 62500-62501
	stays_on_kernel no-peer route
}

@test "so does a firewall that marks the service's packets for another route" {
	add_other_route
	rule client fwmark 9
	on client nft "add table ip m; add chain ip m c { type route hook output priority 0; };
		add rule ip m c tcp dport $PORT meta mark set 9" || skip "this kernel has no route chains"
	stays_on_kernel route ""
}

@test "rules that treat all ports alike do not" {
	add_other_route
	both_set FABSOCK_NETWORKS=192.0.2.0/24
	rule client to "$SERVER_IP"
	rule server sport 1-1023
	begin $MB
	runs_on sockets tcp_side
	finish
}

# talk CODE: the client runs the code on its new socket `s`, connects, and asks the server without end.
talk() {
	need python3
	start_on server "$BUILD/bench/rpcbench" serve "$ADDRESS:$PORT" epoll
	wait_until server_listens
	start_on client python3 -c '
import os, struct, sys, time
from socket import *
s = socket()
exec(sys.argv[3])
s.connect((sys.argv[1], int(sys.argv[2])))
while True:
    s.sendall(struct.pack("=QQ48x", 1, 64)), s.recv(64, MSG_WAITALL), time.sleep(0.001)
    if os.path.exists("mark"):
        s.setsockopt(SOL_SOCKET, SO_MARK, 9)' "$ADDRESS" "$PORT" "$1"
}

@test "a socket that is bound to another device stays on the kernel" {
	add_other_route
	on client ip route add 192.0.2.0/24 via 198.51.100.1 src "$CLIENT_IP" metric 9
	rule server sport "$PORT"
	talk 's.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b"other")'
	says client reason route
}

@test "a mark that selects another route sends a stream back to the kernel" {
	add_other_route
	rule client fwmark 9
	talk 's.setsockopt(SOL_SOCKET, SO_MARK, 8)'
	says client path sockets
	touch mark
	says client reason route
	flows_on anchor 10000
}

@test "an IPsec policy for the service's port keeps a stream on the kernel" {
	local host out
	for host in server client; do
		on "$host" ip -batch - <<-END || skip "this kernel has no ESP"
			xfrm state add src $CLIENT_IP dst $SERVER_IP proto esp spi 257 enc cbc(aes) 0x$(printf %032d 1)
		END
		[[ $host == client ]] && out=out || out=in
		on "$host" ip xfrm policy add src "$CLIENT_IP" dst "$SERVER_IP" proto tcp dport "$PORT" dir "$out" tmpl proto esp
	done
	stays_on_kernel "" route
}

# Puts a third host between the two. Its proxy takes the service's connection, and keeps its addresses and ports.
insert_proxy() {
	need python3
	within server add_host middle
	on server ip link set wire netns "${HOSTS[middle]}"
	on server sh -ec "ip link add wire type veth peer name back netns ${HOSTS[middle]}
		ip address add $SERVER_IP/24 dev wire; ip link set wire up"
	on middle sh -ec "for link in wire back; do ip link set \$link up; done; ip address add 192.0.2.3/32 dev lo
		ip route add $CLIENT_IP dev wire; ip route add $SERVER_IP dev back
		ip rule add fwmark 1 table 9; ip route add local default dev lo table 9"
	on middle sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.proxy_arp=1 net.ipv4.neigh.{wire,back}.proxy_delay=0
	on middle nft "add table ip p; add chain ip p c { type filter hook prerouting priority mangle; };
		add rule ip p c th sport $PORT mark set 1; add rule ip p c th dport $PORT mark set 1"
	within middle start proxy python3 -c '
import sys
from socket import *
door, back = socket(), socket()
for each in door, back:
    each.setsockopt(SOL_IP, IP_TRANSPARENT, 1)
door.bind(("", int(sys.argv[1]))), door.listen(), print("ready", flush=True)
front, name = door.accept()
back.bind(name), back.connect(front.getsockname())
while data := front.recv(1 << 16):
    back.sendall(data)' "$PORT"
	wait_until test -s proxy.log
}

@test "a transparent proxy is not bypassed" {
	insert_proxy
	stays_on_kernel proxy proxy
}

@test "a server that cannot show the SYN is not believed" {
	on server sysctl -qw net.ipv4.tcp_syncookies=2 || skip "this kernel has no SYN cookies"
	stays_on_kernel "" no-proof
}

side_connections_made() {
	on server nstat -asz TcpPassiveOpens | awk '/Opens/ { print $2 - '"$1"' }'
}

@test "sparse streams keep one control channel, and look for no other" {
	converse pool 20 64 1000 0
	says client reason sparse
	sleep 1
	before=$(side_connections_made 20)
	sleep 5
	assert_equal "$(side_connections_made 20)" "$before"
	assert_below "$before" 10
}
