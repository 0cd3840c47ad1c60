#!/usr/bin/env bats
# Which processes have the key in their memory. Changing the user needs root.

load ../../lib/helpers

SCRIPT=$BATS_TEST_DIRNAME/identity.py

setup() {
	((EUID == 0)) || skip "it needs root"
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer's memory is too large to search"
	need python3 ip unshare nsenter
	unshare -n ip link add wire type veth 2>/dev/null || skip "namespaces with veth cannot be made here"
	# Not under BATS_TEST_TMPDIR, which another user may not enter.
	FOLDER=$(mktemp -d -p /tmp)
	chmod 755 "$FOLDER"
	KEY=$FOLDER/key
	"$FABSOCK" keygen "$KEY"
	make_host
	SERVER=$STARTED
	make_host
	CLIENT=$STARTED
	ip link add wire netns "$SERVER" type veth peer name wire netns "$CLIENT"
	nsenter -n -t "$SERVER" sh -c 'ip address add 192.0.2.1/24 dev wire && ip link set wire up'
	nsenter -n -t "$CLIENT" sh -c 'ip address add 192.0.2.2/24 dev wire && ip link set wire up'
	start_on "$SERVER" server
	wait_until nsenter -n -t "$SERVER" sh -c 'ss -Htln | grep -q :5000'
}

teardown() {
	stop_all
	rm -rf "${FOLDER:-}"
}

make_host() {
	start host unshare -n sleep 3600
	wait_until grep -qx sleep "/proc/$STARTED/comm"
}

# start_on HOST server|client [CODE]
start_on() {
	start "$2" nsenter -n -t "$1" env LD_PRELOAD="$PRELOAD" FABSOCK_KEY_FILE="$KEY" FABSOCK_TRANSPORT=sockets \
		python3 "$SCRIPT" "${@:2}"
}

# reaches MARK: waits for the client's mark(), and sets $PID to the process that made it.
reaches() {
	wait_until grep -q "^$1 " "$BATS_TEST_TMPDIR/client.log"
	PID=$(sed -n "s/^$1 //p" "$BATS_TEST_TMPDIR/client.log")
}

status_has() {
	nsenter -n -t "$CLIENT" "$FABSOCK" status --json "$PID" | grep -q "$1"
}

says() {
	wait_until status_has "\"$1\": \"$2\""
}

copies_and_dumped() {
	python3 "$SCRIPT" find "$PID" "$KEY"
}

# begin_fast CODE: the client has a stream on a link, and so the key, and then runs the code.
begin_fast() {
	start_on "$CLIENT" client "mark('first'); talk(); $1"
	reaches first
	says path sockets
	[[ $(copies_and_dumped) == [1-9]*" 0" ]]
	kill -USR1 "$PID"
}

@test "a user who may not read the key file has no copy, and its streams say so" {
	begin_fast 'become_nobody(); mark("second"); talk()'
	reaches second
	assert_equal "$(copies_and_dumped)" "0 0"
	says reason unreadable-key
}

@test "a user whose group may read the key file stays fast" {
	chgrp 65534 "$KEY"
	chmod 440 "$KEY"
	begin_fast 'streams.pop().close(); become_nobody(); mark("second"); talk()'
	reaches second
	says path sockets
}

@test "a child that can read the key file for itself inherits no copy" {
	begin_fast 'go_on_in_child(); mark("second")'
	reaches second
	assert_equal "$(copies_and_dumped)" "0 0"
}

@test "the key lasts through a chroot, also in a child, until the user changes" {
	mkdir "$FOLDER/empty"
	begin_fast "streams.pop().close(); os.chroot('$FOLDER/empty'); go_on_in_child(); mark('second'); talk()
become_nobody(); mark('third'); talk()"
	reaches second
	says path sockets
	kill -USR1 "$PID"
	reaches third
	assert_equal "$(copies_and_dumped)" "0 0"
	says reason unreadable-key
}

@test "libfabric is not loaded into a small address space" {
	start_on "$CLIENT" client 'import resource; resource.setrlimit(resource.RLIMIT_AS, (300 << 20,) * 2); mark("first"); talk()'
	reaches first
	says reason memory
	run -1 grep libfabric "/proc/$PID/maps"
}
