#!/usr/bin/env bats
# fabsock keygen

load ../../lib/helpers

setup() {
	cd "$BATS_TEST_TMPDIR" || return
}

@test "keygen makes the default file and its folders private, whatever the umask" {
	umask 0
	XDG_CONFIG_HOME=$PWD/config "$FABSOCK" keygen
	assert_equal "$(stat -c %a config/fabsock config/fabsock/key | xargs)" "700 600"
	[[ $(<config/fabsock/key) =~ ^fabsock-key-1\ [0-9a-f]{64}$ ]]
}

@test "keygen follows FABSOCK_KEY_FILE or its argument, and each key is new" {
	FABSOCK_KEY_FILE=one "$FABSOCK" keygen
	FABSOCK_KEY_FILE=one "$FABSOCK" keygen two
	run -1 cmp one two
}

@test "keygen overwrites nothing, and follows no symbolic link" {
	echo precious >key
	ln -s elsewhere link
	run -1 "$FABSOCK" keygen key
	assert_contains "$output" "key exists"
	assert_equal "$(<key)" precious
	run -1 "$FABSOCK" keygen link
	[[ ! -e elsewhere ]]
}

@test "keygen explains itself and its failures" {
	run -0 "$FABSOCK" keygen --help
	assert_contains "$output" "Usage: fabsock keygen"
	run -2 "$FABSOCK" keygen --force
	assert_contains "$output" "--force"
	touch file
	run -1 "$FABSOCK" keygen file/key
	assert_contains "$output" "file/key: Not a directory"
	run -1 env -u HOME -u XDG_CONFIG_HOME "$FABSOCK" keygen
	assert_contains "$output" FABSOCK_KEY_FILE
}
