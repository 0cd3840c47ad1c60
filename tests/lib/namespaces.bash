# Hosts on one machine, as named network namespaces. Each lasts until hosts_down, or until the shell that made it ends.

# The id of a process in each host.
declare -gA HOSTS=()
# What `enter` puts in front of commands.
INSIDE=()

# add_host NAME [UNSHARE-OPTION...]: with -Ur it needs no root. Hosts that are added from inside share that user namespace.
add_host() {
	local id parent=$BASHPID
	local hold="ip link set lo up && echo \$\$ && exec tail --pid=$parent -f /dev/null >/dev/null"
	read -r id < <("${INSIDE[@]}" unshare -n "${@:2}" sh -c "$hold" 3>&- 2>&1)
	[[ $id =~ ^[0-9]+$ ]] || { echo "cannot make the host $1: $id" >&2 && return 1; }
	HOSTS[$1]=$id
}

# enter HOST: from here on, `limited`, `start` and the like run there.
enter() {
	INSIDE=(nsenter -n -t "${HOSTS[$1]}")
	[[ /proc/${HOSTS[$1]}/ns/user -ef /proc/self/ns/user ]] || INSIDE+=(-U --preserve-credentials)
}

# within HOST FUNCTION [ARGUMENT...]: enters the host for one call.
within() {
	local INSIDE
	enter "$1"
	"${@:2}"
}

# on HOST COMMAND...
on() {
	local INSIDE
	enter "$1"
	"${INSIDE[@]}" "${@:2}"
}

# join_hosts INTERFACE HOST ADDRESS/PREFIX OTHER-HOST ADDRESS/PREFIX: by a veth pair.
join_hosts() {
	on "$2" ip link add "$1" type veth peer name "$1" netns "${HOSTS[$4]}"
	on "$2" sh -c "ip address add $3 dev $1 && ip link set $1 up"
	on "$4" sh -c "ip address add $5 dev $1 && ip link set $1 up"
}

# hosts_up [UNSHARE-OPTION...]: the usual two, named server and client.
hosts_up() {
	SERVER_IP=192.0.2.1 CLIENT_IP=192.0.2.2
	add_host server "$@"
	within server add_host client
	join_hosts wire server "$SERVER_IP/24" client "$CLIENT_IP/24"
}

hosts_down() {
	((${#HOSTS[@]} == 0)) || kill "${HOSTS[@]}"
	HOSTS=()
}

# Prints why `hosts_up -Ur` or nftables would not work here, and fails.
hosts_possible() {
	local rule='add table inet t; add chain inet t c { type filter hook input priority 0; };
		add rule inet t c numgen random mod 2 0 meta l4proto tcp counter reject with tcp reset'
	unshare -Urn ip link add wire type veth peer name other 2>&1 && unshare -Urn nft "$rule" 2>&1
}
