#!/usr/bin/env bats
# Which processes have the key in their memory. Changing the user needs root.

load ../../lib/helpers

SCRIPT=$BATS_TEST_DIRNAME/identity.py

setup() {
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer's memory is too large to search"
	need python3
	root_hosts_up
	# Not under BATS_TEST_TMPDIR, which another user may not enter.
	FOLDER=$(mktemp -d -p /tmp)
	chmod 755 "$FOLDER"
	KEY=$FOLDER/key
	"$FABSOCK" keygen "$KEY"
	TRANSPORT=sockets,ofi:tcp start_on server
	within server wait_for_port 5000
}

teardown() {
	stop_all
	rm -rf "${FOLDER:-}"
}

# start_on server|client [CODE]
start_on() {
	within "$1" start_preloaded "$1" FABSOCK_KEY_FILE="$KEY" FABSOCK_TRANSPORT="${TRANSPORT:-sockets}" python3 "$SCRIPT" "$@"
}

# reaches MARK: waits for the client's mark(), and sets $PID to the process that made it.
reaches() {
	wait_until grep -q "^$1 " "$BATS_TEST_TMPDIR/client.log"
	PID=$(sed -n "s/^$1 //p" "$BATS_TEST_TMPDIR/client.log")
}

status_has() {
	on client "$FABSOCK" status --json "$PID" | grep -q "$1"
}

says() {
	wait_until status_has "\"$1\": \"$2\""
}

copies_and_dumped() {
	python3 "$SCRIPT" find "$PID" "$KEY"
}

# begin_fast CODE: the client has a stream on a link, and so the key, and then runs the code.
begin_fast() {
	start_on client "mark('first'); talk(); $1"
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

SMALL='import resource; resource.setrlimit(resource.RLIMIT_AS, (300 << 20,) * 2); mark("first"); talk()'

@test "a bundled provider is not opened in a small address space" {
	start_on client "$SMALL"
	reaches first
	says reason memory
}

@test "libfabric is not loaded into a small address space, as it is into a large one" {
	TRANSPORT=ofi:tcp start_on client "$SMALL"
	reaches first
	says reason memory
	run -1 grep libfabric "/proc/$PID/maps"
	TRANSPORT=ofi:tcp start_on client 'mark("second"); talk()'
	reaches second
	wait_until grep libfabric "/proc/$PID/maps"
}
