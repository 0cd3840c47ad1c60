#!/usr/bin/env bats
# The log of a failed run outlives the build, and says how to run it again.

load ../lib/runs

# drive NAME COMMAND...: as make check would.
drive() {
	AM_TAP_AWK='awk' "$SOURCE/tests/lib/run-and-keep" kept sh "$SOURCE/build-aux/tap-driver.sh" --test-name "$1" \
		--log-file test.log --trs-file test.trs --color-tests no --enable-hard-errors yes --expect-failure no -- "${@:2}"
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
}

@test "a test that passes leaves no log, and one that crashes does" {
	drive passes printf '1..1\nok 1\n'
	[[ ! -e kept ]]
	drive some/model sh -c 'echo 1..1; echo seed 77; exit 134'
	grep -x 'seed 77' kept/*-some-model.log
}

@test "a failed random run prints its settings, seed and output" {
	FABSOCK_IDLE=9 run -1 test_on kernel random/threaded/threaded --seed 4711 --count 2 3>/dev/null
	assert_contains "$output" "FABSOCK_IDLE=9 FABSOCK_TRANSPORT=kernel "
	assert_contains "$output" "--seed 4711 --count 2"
	assert_contains "$output" "2 scripts, 0 differences; 0% of"
}
