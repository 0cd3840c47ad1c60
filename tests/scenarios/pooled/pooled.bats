#!/usr/bin/env bats
# Upgrades toward a known peer, which the program's own threads make on links that are kept mapped.

load ../../lib/runs

scenario() {
	run -0 preloaded "${@:2}" "$BUILD/tests/scenarios/pooled/pooled" "$1"
}

# tester PROGRAM [ARGUMENT...]: with most of its upgrades by a shortcut.
tester() {
	need_hooks
	FABSOCK_TEST_SHORTCUT=1 FABSOCK_LOG_FILE=$BATS_TEST_TMPDIR/log test_on shm "$@"
	assert_below 20 "$(grep -c 'takes spare link' "$BATS_TEST_TMPDIR/log")"
}

@test "short connections take turns on a few links, which are unmapped once idle" { scenario reuse; }
@test "short connections to two servers in turn are fast" { scenario turns; }
@test "a pool of quiet connections moves" { scenario pool; }
@test "connections of one request start no thread" { scenario single; }
@test "a threshold that the user has set holds for each stream" { scenario cold FABSOCK_UPGRADE_AFTER=128; }
@test "a server may fork or exec at any point of a shortcut" { scenario server-heirs; }
@test "a client may leave a stream to its child before the answer" { scenario client-heirs; }
@test "a server may die at any point of a shortcut" { scenario death; }

@test "a peer of another user can neither ask nor answer for a connection that is not its own" {
	setpriv --reuid 12345 true || skip "it needs a second user"
	run -0 preloaded "$BUILD/tests/scenarios/pooled/pooled" forged-request as-another-user
	run -0 preloaded "$BUILD/tests/scenarios/pooled/pooled" forged-answer as-another-user
}

@test "nor can a peer of the same user" {
	scenario forged-request
	scenario forged-answer
}

@test "threaded scripts on pooled links" {
	tester random/threaded/threaded --seed 7000000 --count "$(amount 1000 50000)" --jobs 4
}

@test "paired scripts on pooled links" {
	tester random/differential/differential --seed 7000000 --count "$(amount 300 10000)" --fast 5
}

@test "faults on pooled links" {
	tester random/faults/faults --seed 70000 --count "$(amount 60 1000)" --fast 20
}
