#!/usr/bin/env bats
# The commands of docs/operations.md, as they are written, under real systemd. It runs in a guest; see `run`.

load ../../lib/helpers

setup() {
	[[ $HOSTNAME == guest1 ]] || skip "it changes the machine, so it runs only under make check-guests"
	unset FABSOCK_CONFIG XDG_CONFIG_HOME
	cd "$BATS_TEST_TMPDIR" || return
}

teardown() {
	[[ $HOSTNAME == guest1 ]] || return 0
	jobs -pr | xargs -r kill
	journalctl --no-pager -n 15 -u fabsock-metrics
	dpkg --install /mnt/fabsock_*.deb
	prlimit --pid 1 --locks=unlimited
	systemctl stop redis-server
}

# follow HEADING [NUMBER]: runs that section's commands, or those of one of its blocks.
follow() {
	awk -v heading="$1" -v wanted="${2:-0}" '/^##+ / { inside = substr($0, index($0, " ") + 1) == heading }
		/^```/ { code = inside && $0 == "```sh" && (++block == wanted || !wanted); next } code' \
		"$SOURCE/docs/operations.md" >commands
	[[ -s commands ]]
	# shellcheck source=/dev/null
	source commands >output 3>&-
	cat output
}

redis_is() {
	fabsock status --json --program redis-server | jq -e --arg state "$1" 'length > 0 and all(.path + " " + .reason == $state)'
}

is_counted() {
	grep -E '^fabsock_bytes_total.program="redis-server",role="server",port="6379",path="shm". [1-9]' \
		/var/lib/prometheus/node-exporter/fabsock.prom
}

@test "operations.md leads from a canary to the whole host, and back" {
	follow "Try it on a canary"
	wait_until redis_is "shm none"
	follow "See whether it helps"
	grep switched-off output
	wait_until redis_is "shm none"
	follow "Watch it"
	is_counted
	rm /var/lib/prometheus/node-exporter/fabsock.prom
	POLL_SECONDS=1 wait_until is_counted
	follow "Roll it out"
	setpriv --reuid redis --regid redis --clear-groups fabsock doctor | grep "/etc/fabsock/key has 1"
	kill %%

	follow "The whole host"
	systemctl daemon-reexec
	grep -q libfabsock-preload /proc/1/maps
	systemctl restart systemd-journald redis-server
	assert_equal "$(su -s /bin/sh -c 'id -un' nobody 2>&1)" nobody
	redis-benchmark -l -q -c 4 ping >/dev/null 3>&- &
	wait_until redis_is "shm none"
	kill %%

	follow "Roll back" 1
	systemctl restart redis-server
	redis-benchmark -l -q -c 4 ping >/dev/null 3>&- &
	wait_until redis_is "kernel switched-off"
	follow "Roll back" 2
	[[ ! -e /etc/ld.so.preload && ! -e /etc/fabsock ]]
	run -1 grep fabsock "/proc/$(pidof redis-server)/maps"
	assert_equal "$(redis-cli ping 2>&1)" PONG
	systemctl daemon-reexec
}
