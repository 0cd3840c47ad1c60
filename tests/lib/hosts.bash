# Two hosts on one machine: network namespaces named server and client, joined by a veth pair. It needs no root, but
# user namespaces. Each lasts as long as a process that waits for the shell which made it.

# shellcheck disable=SC2034
SERVER_IP=192.0.2.1 CLIENT_IP=192.0.2.2 PORT=5000
declare -gA HOSTS

# on HOST COMMAND...
on() {
	nsenter --preserve-credentials -U -n -t "${HOSTS[$1]}" "${@:2}"
}

# Prints why there can be no hosts here, and fails.
hosts_possible() {
	local rule='add table inet t; add chain inet t c { type filter hook input priority 0; };
		add rule inet t c numgen random mod 2 0 meta l4proto tcp counter reject with tcp reset'
	unshare -Urn ip link add wire type veth peer name other 2>&1 && unshare -Urn nft "$rule" 2>&1
}

# hold HOST COMMAND...: the command makes the namespaces, and runs its further arguments in them.
hold() {
	local ready parent=$BASHPID
	read -r ready < <("${@:2}" sh -c "echo \$\$; exec tail --pid=$parent -f /dev/null >/dev/null" 3>&- 2>&1)
	HOSTS[$1]=$ready
}

hosts_up() {
	hold server unshare -Urn
	hold client on server unshare -n
	on server ip -batch - <<-END
		link add wire type veth peer name wire netns ${HOSTS[client]}
		address add $SERVER_IP/24 dev wire
		link set lo up
		link set wire up
	END
	on client ip -batch - <<-END
		address add $CLIENT_IP/24 dev wire
		link set lo up
		link set wire up
	END
}

hosts_down() {
	((${#HOSTS[@]} == 0)) || kill "${HOSTS[@]}"
	HOSTS=()
}

# Gives each host a chain named faults, and counts the bytes that get past it: the program's TCP, other TCP, and UDP.
hosts_count() {
	local host
	for host in server client; do
		on "$host" nft -f - <<-END
			table inet test {
				counter anchor {}
				counter tcp_side {}
				counter udp_side {}
				chain faults {
					type filter hook input priority 0
				}
				chain tally {
					type filter hook input priority 1
					tcp dport $PORT counter name anchor accept
					tcp sport $PORT counter name anchor accept
					meta l4proto tcp counter name tcp_side
					meta l4proto udp counter name udp_side
				}
			}
		END
	done
}

# counted HOST anchor|tcp_side|udp_side
counted() {
	on "$1" nft list counter inet test "$2" | awk '$1 == "packets" { print $4 }'
}

# fault RULE...: adds an nftables rule for what arrives at either host.
fault() {
	on server nft add rule inet test faults "$@"
	on client nft add rule inet test faults "$@"
}

# Prints the server's port and the client's of its busiest TCP connection but the program's own: the provider's.
link_ports() {
	on server ss -HOtin state established "sport != :$PORT" |
		sed -nE 's/^\S+ +\S+ +\S+:([0-9]+) +\S+:([0-9]+) .*bytes_received:([0-9]+).*/\3 \1 \2/p' |
		sort -rn | awk 'NR == 1 { print $2, $3 }'
}

# fault_on_link VERDICT...
fault_on_link() {
	local server_port client_port
	read -r server_port client_port < <(link_ports)
	fault tcp sport . tcp dport "{ $server_port . $client_port, $client_port . $server_port }" "$@"
}

server_listens() {
	[[ $(on server ss -Htln "sport = :$PORT") ]]
}
