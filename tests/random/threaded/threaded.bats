#!/usr/bin/env bats
# Random scripts with several threads at each end keep TCP's promises, while most of their bytes take a link.

load ../../lib/runs

compare_on() {
	test_on "$1" random/threaded/threaded "${@:2}"
}

@test "kernel TCP keeps the promises" {
	limited "$BUILD/tests/random/threaded/threaded" --count "$(amount 500 5000)" --mortal 200
}

@test "a run whose bytes stay on the kernel fails" {
	FABSOCK_TRANSPORT=kernel run -1 limited "$BUILD/tests/random/threaded/threaded" --preload "$PRELOAD" --count 20
	assert_contains "$output" "0 differences; 0% of"
}

@test "threaded scripts on shm" {
	compare_on shm --count "$(amount 2000 100000)" --jobs 8
}

@test "threaded scripts on shm, with the library's threads held up at random" {
	need_hooks
	FABSOCK_TEST_JITTER=3 compare_on shm --seed 8000000 --count "$(amount 1500 30000)" --jobs 8
}

@test "threaded scripts that all end in an exit or a kill, on shm" {
	compare_on shm --seed 1000000 --count "$(amount 300 3000)" --mortal 1000 --jobs 8
}

@test "many streams between two processes, on shm" {
	compare_on shm --seed 2000000 --count "$(amount 100 1000)" --streams 32
}

@test "threaded scripts on sockets" {
	compare_on sockets --seed 3000000 --count "$(amount 400 10000)"
}

@test "many streams between two processes, on sockets" {
	compare_on sockets --seed 4000000 --count "$(amount 30 300)" --streams 32
}

@test "many streams on a plain trunk, where bulk stays in the rings" {
	FABSOCK_ENCRYPT=off compare_on sockets --seed 7000000 --count "$(amount 30 1000)" --streams 32
}

@test "threaded scripts on rxd" {
	compare_on rxd --seed 5000000 --count "$(amount 400 10000)"
}

@test "many streams between two processes, on rxd" {
	compare_on rxd --seed 6000000 --count "$(amount 30 300)" --streams 32
}
