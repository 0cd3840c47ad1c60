# Containers on one host: a server and a client on a bridge, and a service address that leads to the server through
# DNAT and masquerading. Root gets different users too; anybody else gets a user namespace.

load ../../lib/helpers
load ../../lib/conformance

# shellcheck disable=SC2034
SERVER_IP=10.0.0.1 SERVICE_IP=10.9.9.9

# plug HUB POD NUMBER
plug() {
	on "$1" ip -batch - <<-END
		link add port$3 type veth peer name wire netns ${HOSTS[$2]}
		link set port$3 master hub up
	END
	on "$2" ip -batch - <<-END
		address add 10.0.0.$3/24 dev wire
		address add fd00::$3/64 dev wire nodad
		link set wire up
		route add default via 10.0.0.254
		route add default via fd00::fe
	END
}

# network_up HUB SERVER CLIENT: the hosts' names, under which pods.py finds their ids in the environment.
# Every network has the same addresses.
network_up() {
	local name
	for name; do
		add_host "$name"
		export "$name=${HOSTS[$name]}"
	done
	on "$1" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
	on "$1" ip -batch - <<-END
		link add hub type bridge mcast_snooping 0
		address add 10.0.0.254/24 dev hub
		address add fd00::fe/64 dev hub nodad
		link set hub up
	END
	plug "$1" "$2" 1
	plug "$1" "$3" 2
	on "$1" nft -f - <<-END
		table inet services {
			chain in {
				type nat hook prerouting priority dstnat
				ip daddr $SERVICE_IP dnat to $SERVER_IP
				ip6 daddr fd09::9 dnat to fd00::1
			}
			chain out {
				type nat hook postrouting priority srcnat
				ct status dnat masquerade random
			}
		}
	END
}

setup() {
	local why rule='add table inet t; add chain inet t c { type nat hook postrouting priority 0; }; add rule inet t c masquerade'
	need ip nft nsenter sysctl
	why=$(unshare -Urn sh -c "ip link add hub type bridge && ip link add wire type veth && nft '$rule'" 2>&1) ||
		skip "there can be no bridge with NAT here: $why"
	if ((EUID)); then
		add_host owner -Ur
		enter owner
	else
		export PODS_USERS=1
	fi
	network_up HUB SERVER CLIENT
	# Other users cannot enter the test's own folder.
	MEET=$(mktemp -d /tmp/fabsock-meet.XXXXXX)
	chmod 1777 "$MEET"
	export FABSOCK_MEET=$MEET PYTHONPATH=$SOURCE/tests/system/containers CONFORMANCE_HEAT_SECONDS=30
}

teardown() {
	stop_all
	[[ ! ${MEET:-} ]] || rm -rf "$MEET"
}
