#!/usr/bin/env bats
# The whole host: /etc/ld.so.preload and /etc/fabsock, on a private machine.

load command
load ../../lib/machine

# put FILE LINE...
put() {
	printf '%s\n' "${@:2}" | limited tee "$1" >/dev/null
}

whole_host() {
	[[ ! $SANITIZER_RUNTIME ]] || skip "a sanitized library cannot be loaded into every program"
	as_nobody
	private_machine
	unset FABSOCK_CONFIG
	LIBRARY=$PUBLIC/lib/libfabsock-preload.so FABSOCK=$PUBLIC/bin/fabsock
	CLIENT=(python3 "$PUBLIC/peer.py" client "$PORT")
	limited rm -rf /etc/fabsock
	put /etc/ld.so.preload "$LIBRARY"
}

configure() {
	limited mkdir -p -m 755 /etc/fabsock
	put /etc/fabsock/fabsock.conf "$@"
}

serve_plainly() {
	start server python3 "$PUBLIC/peer.py" server "$PORT"
	wait_for_port "$PORT"
}

# all_are STATE: the path and the reason of both ends.
all_are() {
	fabsock status --json --port "$PORT" | jq -e --arg state "$1" 'map(.path + " " + .reason) == [$state, $state]'
}

any_has_reason() {
	[[ $(fabsock status --json --reason "$1") != "[]" ]]
}

# A set-user-ID Python, which only the test's root and nobody can reach.
make_setuid_python() {
	chmod 750 "$PUBLIC"
	chgrp nogroup "$PUBLIC"
	install -m 4755 "$(readlink -f /usr/bin/python3)" "$PUBLIC/privileged"
	[[ $("${NOBODY[@]}" "$PUBLIC/privileged" -Ic 'import os; print(os.geteuid())') == 0 ]] || skip "/tmp is mounted nosuid"
	PRIVILEGED=("$PUBLIC/privileged" -I "$PUBLIC/peer.py" client "$PORT")
}

@test "programs of two users are accelerated with no variable, and others print nothing" {
	whole_host
	serve_plainly
	limited "${NOBODY[@]}" env -i "${CLIENT[@]}" 'heat(sock)'
	fabsock run -- "${CLIENT[@]}" 'heat(sock)'
	run -0 limited "${NOBODY[@]}" sh -c 'ls / | sort >/dev/null'
	assert_equal "$output" ""
}

@test "a program that also gets another copy by LD_PRELOAD works" {
	whole_host
	serve_plainly
	run -0 preloaded "${CLIENT[@]}" 'exchange(sock, 3000)'
	assert_equal "$output" ""
}

@test "a mistake in the settings file prints nothing, and shows in status, doctor and metrics" {
	whole_host
	configure 'ports = 80000'
	run -0 limited ls -d /
	assert_equal "$output" /
	serve_plainly
	start client "${CLIENT[@]}" 'chatter(sock)'
	wait_until all_are "kernel settings"
	run -1 fabsock doctor
	assert_contains "$output" '/etc/fabsock/fabsock.conf:1: ports: "80000" is not valid'
	run -1 fabsock doctor --pid "$(limited pgrep -f '^python3.* server')"
	assert_contains "$output" '/etc/fabsock/fabsock.conf:1: ports: "80000" is not valid'
	fabsock metrics | grep -Fx 'fabsock_settings_refused{program="python3"} 2'

	configure 'ports = 80'
	for hidden in /etc/fabsock/fabsock.conf /etc/fabsock; do
		limited chmod 700 "$hidden"
		run -0 limited "${NOBODY[@]}" ls -d /
		assert_equal "$output" /
	done
	assert_contains "$(fabsock doctor)" "chmod 755 /etc/fabsock"
}

@test "a set-user-ID program is accelerated, and its caller chooses neither settings nor section" {
	whole_host
	make_setuid_python
	configure '[other]' "log_file = $PUBLIC/section.log"
	ln -s privileged "$PUBLIC/other"
	serve_plainly
	run -0 limited "${NOBODY[@]}" env FABSOCK_LOG_FILE="$PUBLIC/variable.log" FABSOCK_TRANSPORT=kernel FABSOCK_TYPO=1 \
		"$PUBLIC/other" "${PRIVILEGED[@]:1}" 'assert os.geteuid() == 0; heat(sock)'
	[[ ! -e $PUBLIC/section.log && ! -e $PUBLIC/variable.log && ! $output ]]
	configure '[privileged]' "log_file = $PUBLIC/section.log"
	limited "${NOBODY[@]}" "$PUBLIC/other" "${PRIVILEGED[@]:1}" 'heat(sock)'
	grep -q "on shm" "$PUBLIC/section.log"

	configure 'nonsense'
	run -0 limited "${NOBODY[@]}" "${PRIVILEGED[@]}" 'exchange(sock, 1)'
	assert_equal "$output" ""
	run -0 limited su -s /bin/sh -c 'id -un' nobody
	assert_equal "$output" nobody
}

@test "libfabric in a set-user-ID program sees none of its caller's variables" {
	whole_host
	make_setuid_python
	install -D -t "$PUBLIC/lib/libfabric" "$BUILD"/rstream/link/fabric/.libs/libfabsock_{environment,verbs}.so
	configure 'transport = ofi:tcp'
	serve_plainly
	run -0 limited "${NOBODY[@]}" env FI_LOG_LEVEL=info "${CLIENT[@]}" 'heat(sock)'
	assert_contains "$output" libfabric:
	run -0 limited "${NOBODY[@]}" env FI_LOG_LEVEL=info "${PRIVILEGED[@]}" 'heat(sock)'
	assert_equal "$output" ""
}

@test "off --all --persist holds for programs that start later, until on --all" {
	whole_host
	run -2 fabsock off --persist 1
	run -1 limited "${NOBODY[@]}" "$FABSOCK" off --all --persist
	assert_contains "$output" "cannot make /etc/fabsock/off"
	(umask 077 && fabsock off --all --persist && fabsock off --all --persist)
	serve_plainly
	start client "${NOBODY[@]}" env -i "${CLIENT[@]}" 'chatter(sock)'
	wait_until all_are "kernel switched-off"
	run -1 fabsock doctor
	assert_contains "$output" "fabsock on --all"
	run -1 limited "${NOBODY[@]}" "$FABSOCK" on --all
	assert_contains "$output" "cannot remove /etc/fabsock/off"
	fabsock on --all
	wait_until all_are "shm none"
	limited "${CLIENT[@]}" 'heat(sock)'

	fabsock off --all --persist
	fabsock status --json --port "$PORT" | jq -e 'length == 2 and all(.path == "kernel")'
	run -0 limited prlimit --locks=0 "$FABSOCK" run --report -- "${CLIENT[@]}" 'exchange(sock, 1000)'
	assert_contains "$output" "1 switched-off"
}

@test "the host's key serves a user who has none, and a user's own comes first" {
	need ip
	private_machine
	limited rm -rf /etc/fabsock
	limited ip link add near type veth peer name far || skip "no veth can be made"
	start far unshare --net sleep 600
	wait_until limited pgrep -fx 'sleep 600'
	local far=(nsenter --net -t "$(limited pgrep -fx 'sleep 600')")
	limited ip link set far netns "${far[-1]}"
	limited sh -c 'ip address add 192.0.2.1/24 dev near && ip link set near up'
	limited "${far[@]}" sh -c 'ip address add 192.0.2.2/24 dev far && ip link set far up'
	export PEER_ADDRESS=192.0.2.1 FABSOCK_TRANSPORT=sockets XDG_CONFIG_HOME=$PWD/config

	(umask 077 && fabsock keygen /etc/fabsock/key)
	assert_equal "$(limited stat -c %a /etc/fabsock /etc/fabsock/key | xargs)" "755 600"
	assert_contains "$(fabsock doctor)" "/etc/fabsock/key has 1"
	serve env -u HOME -u XDG_CONFIG_HOME
	limited "${far[@]}" env LD_PRELOAD="$PRELOAD" "${CLIENT[@]}" 'heat(sock)'

	assert_contains "$(fabsock keygen)" "in place of /etc/fabsock/key"
	start client "${far[@]}" env LD_PRELOAD="$PRELOAD" "${CLIENT[@]}" 'chatter(sock)'
	wait_until any_has_reason wrong-key
	assert_contains "$(FABSOCK_KEY_FILE=/missing fabsock doctor)" "/missing does not exist"
}

# unlists BEFORE AFTER: with \n for line ends; "none" if the file is to go.
unlists() {
	printf '%b' "$1" | limited tee /etc/ld.so.preload >/dev/null
	limited sh "$PUBLIC/unlist" >/dev/null 2>&1
	assert_equal "$(limited cat /etc/ld.so.preload 2>/dev/null || echo none)" "$(printf '%b' "$2")"
}

@test "unlist-preload takes our library out of /etc/ld.so.preload, and nothing else" {
	whole_host
	sed "s|@libdir@|$PUBLIC/lib|" "$SOURCE/systemd/unlist-preload.in" >"$PUBLIC/unlist"
	ln -s lib "$PUBLIC/link"
	unlists "$LIBRARY\n" none
	limited sh "$PUBLIC/unlist"
	unlists "$PUBLIC/link//libfabsock-preload.so" none
	unlists "$LIBRARY\r\n" none
	unlists "libfabsock-preload.so /usr/\$LIB/libfabsock-preload.so\n" none
	unlists "# $LIBRARY\nlibm.so.6:$LIBRARY\tlibdl.so.2 # why\n$LIBRARY # ours\n" "# $LIBRARY\nlibm.so.6 libdl.so.2 # why"
	assert_equal "$(limited stat -c %a /etc/ld.so.preload)" 644
	unlists "/opt/libfabsock-preload.so  *\n" "/opt/libfabsock-preload.so  *"
}
