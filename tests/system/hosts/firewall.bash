# The firewalls of the two hosts from hosts_up: they count bytes, and make faults.

PORT=5000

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
