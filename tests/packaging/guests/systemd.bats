#!/usr/bin/env bats
# The packaged drop-ins under real systemd, with clients on this host and on another. It runs in a guest; see `run`.

load ../../lib/helpers

HERE=192.0.2.1

setup() {
	[[ $HOSTNAME == guest1 ]] || skip "it changes the machine, so it runs only under make check-guests"
	unset FABSOCK_CONFIG
	# An emulated machine is too slow for the governor, which this turns off.
	printf 'upgrade_after = 16\nlog = 1\n' >/etc/fabsock/fabsock.conf
}

teardown() {
	[[ ${UNIT:-} ]] || return 0
	fabsock status --processes
	journalctl --no-pager -n 40 -u "$UNIT"
	on_other_host 'cat /root/log; rm -f /root/log'
	systemctl stop "$UNIT"
	rm -rf /etc/systemd/system/*.d/fabsock.conf /etc/fabsock/key
}

# turn_on UNIT FOLDER DROP-IN: the manual's recipe.
turn_on() {
	UNIT=$1
	mkdir -p "/etc/systemd/system/$2"
	ln -s "/usr/share/fabsock/systemd/$3" "/etc/systemd/system/$2/fabsock.conf"
	systemctl daemon-reload
	systemctl restart "$UNIT"
}

on_other_host() {
	limited socat -t "$DEADLINE" - TCP:192.0.2.2:1000,retry=100 <<<"$*"
}

# share_key GROUP
share_key() {
	fabsock keygen "$BATS_TEST_TMPDIR/key" >/dev/null
	install -m 440 -o root -g "$1" "$BATS_TEST_TMPDIR/key" /etc/fabsock/key
	echo 'key_file = /etc/fabsock/key' >>/etc/fabsock/fabsock.conf
	on_other_host "install -m 600 /dev/stdin /root/key <<<'$(</etc/fabsock/key)'"
}

# run_client TRANSPORT PORT COMMAND: sets $output, and $CARRIED to the bytes that passed the port.
run_client() {
	local under="env FABSOCK_CONFIG=/dev/null fabsock run --transport $1 --upgrade-after 16 --upgrade-wait 60000"
	iptables -F
	iptables -A INPUT -p tcp --dport "$2"
	iptables -A OUTPUT -p tcp --sport "$2"
	if [[ $1 == shm ]]; then
		run limited setpriv --reuid nobody --regid nogroup --clear-groups bash -c "cd / && $under -- $3"
	else
		run on_other_host "$under --key-file /root/key --log-file /root/log -- $3"
	fi
	CARRIED=$(iptables -L -nvx | awk -v port="pt:$2" 'index($0, port) { sum += $2 } END { print sum }')
}

# is_carried PORT BYTES OUTPUT COMMAND: from both hosts the command prints OUTPUT, and few of its bytes pass the port.
is_carried() {
	local transport
	for transport in shm sockets rxd; do
		run_client "$transport" "$1" "$4"
		echo "# $UNIT on $transport: the kernel carried $CARRIED bytes, of $2" >&3
		assert_equal "$transport: $output" "$transport: $3"
		assert_below 0 "$CARRIED"
		assert_below "$CARRIED" $(($2 / 4))
	done
}

@test "Redis is accelerated in its sandbox, saves, and goes back to plain TCP" {
	printf 'bind 0.0.0.0\nprotected-mode no\n' >>/etc/redis/redis.conf
	echo 'networks = 192.0.2.0/24' >>/etc/fabsock/fabsock.conf # the unit denies AF_NETLINK
	share_key redis
	turn_on redis-server redis-server.service.d redis-server.conf
	value=$(printf '%0999d' 7)
	redis-cli set key "$value"
	is_carried 6379 2000000 "$(printf "$value%.0s\n" {1..2000} | cksum)" "redis-cli -h $HERE -r 2000 get key | cksum"
	redis-cli bgsave
	wait_until grep -q "Background saving terminated with success" /var/log/redis/redis-server.log
	assert_equal "$(systemctl show --value -p NRestarts "$UNIT")" 0

	rm /etc/systemd/system/redis-server.service.d/fabsock.conf
	systemctl daemon-reload
	systemctl restart "$UNIT"
	assert_equal "$(redis-cli get key)" "$value"
	run -1 grep fabsock "/proc/$(pidof redis-server)/maps"
}

@test "PostgreSQL is accelerated, and reloads" {
	pg_conftool set listen_addresses '*'
	pg_conftool set ssl off
	echo 'host all all 192.0.2.0/24 trust' >>/etc/postgresql/15/main/pg_hba.conf
	share_key postgres
	turn_on postgresql@15-main postgresql@.service.d postgresql.conf
	systemctl reload "$UNIT"
	is_carried 5432 5000000 "$(printf '%999.0s\n' {1..5000} | tr ' ' 0 | cksum)" \
		"psql -XAt -h $HERE -U postgres -v FETCH_COUNT=20 -c \"select repeat('0', 999) from generate_series(1, 5000)\" | cksum"
}

@test "nginx is accelerated, after a reload and a binary upgrade" {
	head -c 20000 /dev/zero >/var/www/html/file
	share_key www-data
	turn_on nginx nginx.service.d nginx.conf
	systemctl reload "$UNIT"
	old=$(</run/nginx.pid)
	limited /etc/init.d/nginx upgrade 3>&-
	wait_until has_ended "$old"
	is_carried 80 6000000 "$(head -c 6000000 /dev/zero | cksum)" "curl -sSf 'http://$HERE/file?[1-300]' | cksum"
	systemctl is-active "$UNIT"
}
