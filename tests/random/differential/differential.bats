#!/usr/bin/env bats
# Random scripts give the same results under the preload as on kernel TCP.

load ../../lib/runs

compare_on() {
	test_on "$1" random/differential/differential "${@:2}"
}

@test "kernel TCP agrees with itself" {
	limited "$BUILD/tests/random/differential/differential" --count "$(amount 300 10000)"
}

@test "a run in which the fast path carried too little fails" {
	run -1 limited "$BUILD/tests/random/differential/differential" --count 20 --fast 1
	assert_contains "$output" "0 differences; 0% of"
}

@test "scripts on shm" {
	compare_on shm --count "$(amount 2000 100000)" --fast 20
}

@test "scripts on shm, with upgrades and hand-backs all the time" {
	need_hooks
	FABSOCK_UPGRADE_AFTER=0 FABSOCK_TEST_CHURN=500 compare_on shm --seed 1000000 --count "$(amount 1000 20000)" --fast 5
}

@test "a reset at close does not race with the peer's replay" {
	compare_on shm --seed 25313 --count 1 --repeat 300
}

# Each new process loads libfabric, so few ends are mortal.
@test "scripts on sockets" {
	compare_on sockets --seed 2000000 --count "$(amount 300 10000)" --mortal 1 --fast 10
}

@test "a stream stays writable while its hand-back waits for the channel" {
	compare_on sockets --seed 2000231 --count 1 --mortal 1 --repeat 150
}

@test "a close with unread bytes replays before it resets, though the channel has news" {
	compare_on sockets --seed 2000256 --count 1 --mortal 1 --repeat 150
}

@test "scripts on a plain trunk, where bulk stays in the rings" {
	FABSOCK_ENCRYPT=off compare_on sockets --seed 4000000 --count "$(amount 100 10000)" --mortal 1 --fast 10
}

@test "scripts on rxd" {
	compare_on rxd --seed 3000000 --count "$(amount 300 10000)" --mortal 1 --fast 10
}
