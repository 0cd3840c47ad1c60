#!/usr/bin/env bats
# Shared memory between containers: who gets it, who does not, and what the programs see.

load pods

# passes FOLDER [NAME...]
passes() {
	limited python3 "$CONFORMANCE/run" --cases "$BATS_TEST_DIRNAME/$1" --preload "$PRELOAD_LIBRARY" \
		--timeout 50 "${@:2}"
}

# Each case has a folder of its own.
all_pass() {
	local name names
	names=$(cases_in "$BATS_TEST_DIRNAME/cases/$1.py")
	[[ $names ]]
	for name in $names; do
		mkdir -m 1777 "$MEET/$name"
		FABSOCK_MEET=$MEET/$name passes cases "$name"
	done
}

# on_tmpfs OPTIONS COMMAND...: with the folder as a mount of its own.
on_tmpfs() {
	local INSIDE=("${INSIDE[@]}" unshare -m sh -c "mount -t tmpfs -o $1 none $MEET && exec \"\$@\"" -)
	"${@:2}"
}

# A key that every user may read is refused, so one user runs both ends.
with_key() {
	"$FABSOCK" keygen "$BATS_TEST_TMPDIR/key"
	export FABSOCK_KEY_FILE=$BATS_TEST_TMPDIR/key PODS_USERS=
}

# container NAME POD USER ARGUMENT...: end.py in user, PID, mount and IPC namespaces of its own.
container() {
	local user=()
	[[ ! ${PODS_USERS:-} ]] || user=(setpriv --reuid "$3" --regid "$3" --clear-groups)
	within "$2" start "$1" "${user[@]}" unshare -Urpfim --mount-proc --kill-child \
		env PATH=/usr/bin:/bin LD_PRELOAD="$MEET/image/libfabsock-preload.so" PYTHONPATH="$MEET/image" \
		python3 -B "$MEET/image/end.py" "${@:4}"
}

path_of() {
	limited "$FABSOCK" status --json "$1" | jq -r '.[] | select(.peer | endswith(":7000")) | .path'
}

@test "streams meet, and proxies and twins are not mistaken for peers" {
	network_up TWIN_HUB TWIN_SERVER TWIN_CLIENT
	all_pass 1_meeting
}

@test "a third process in the folder gets nothing" {
	all_pass 2_third_party
}

@test "the program sees nothing of the probe" {
	all_pass 3_unseen
}

@test "a missing, read-only or full folder gives one reason" {
	CLIENTS_REASON=meet-folder FABSOCK_MEET=$MEET/missing passes settings bad_folder
	CLIENTS_REASON=meet-folder on_tmpfs ro passes settings bad_folder
	CLIENTS_REASON=not-met on_tmpfs nr_inodes=1 passes settings bad_folder
}

@test "with a key, a meeting still comes before the fabric, and needs no SYN" {
	with_key
	passes settings meeting_comes_before_the_fabric
	passes settings key_stands_in_for_the_syn
	FABSOCK_TRANSPORT=shm passes settings key_stands_in_for_the_syn
}

@test "ends with a key and different folders take the fabric" {
	export PYTHONPATH=$PYTHONPATH:$CONFORMANCE
	with_key
	# On a crowded machine the governor would soon send a lone ping-pong back.
	export FABSOCK_TRANSPORT=shm,sockets
	mkdir "$MEET/other"
	within SERVER start_preloaded server FABSOCK_MEET="$MEET/other" python3 -B "$BATS_TEST_DIRNAME/end.py" serve "$SERVER_IP" 7000
	within SERVER wait_for_port 7000
	within CLIENT start_preloaded client python3 -B "$BATS_TEST_DIRNAME/end.py" talk "$SERVER_IP" 7000
	wait_until grep -q 'off the kernel' "$BATS_TEST_TMPDIR/client.log"
	assert_equal "$(path_of "$STARTED")" sockets
}

@test "without the setting nothing is asked of the kernel, and nothing is loaded" {
	unset FABSOCK_MEET
	FABSOCK_KEY_FILE=/nonexistent/key passes settings unset
}

@test "containers with all their own namespaces meet, and status shows it" {
	mkdir "$MEET/image"
	cp "$PRELOAD_LIBRARY" "$MEET/image/libfabsock-preload.so"
	cp "$BATS_TEST_DIRNAME"/{end,scenes}.py "$CONFORMANCE/harness.py" "$MEET/image"
	touch "$MEET/image/pods.py"
	chmod -R a+rX "$MEET/image"
	container server SERVER 61001 serve "$SERVER_IP" 7000
	local first=$STARTED
	within SERVER wait_for_port 7000
	container client CLIENT 61002 talk "$SERVICE_IP" 7000
	wait_until grep -q 'off the kernel' "$BATS_TEST_TMPDIR/client.log"
	assert_equal "$(path_of "$(pgrep -P "$STARTED")")" shm
	# The first process of a PID namespace ignores gentler signals.
	kill -KILL "$first" "$STARTED"
}

@test "doctor tries the folder, and says what is wrong with it" {
	export FABSOCK_TRANSPORT=shm
	run -0 limited "$FABSOCK" doctor
	assert_contains "$output" "$MEET works"
	assert_equal "$(ls "$MEET")" ""
	FABSOCK_MEET=$MEET/missing run -1 limited "$FABSOCK" doctor
	assert_contains "$output" "missing is missing"
	run -1 on_tmpfs ro limited "$FABSOCK" doctor
	assert_contains "$output" "$MEET is read-only"
	run -1 on_tmpfs nr_inodes=1 limited "$FABSOCK" doctor
	assert_contains "$output" "$MEET is full"
}
