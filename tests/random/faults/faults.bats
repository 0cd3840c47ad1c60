#!/usr/bin/env bats
# Whatever happens to an end, a reader gets all the bytes, or a correct prefix and an error, and nothing hangs.

load ../../lib/runs

@test "faults on kernel TCP" {
	limited "$BUILD/tests/random/faults/faults" --count "$(amount 30 500)"
}

@test "faults on shm" {
	test_on shm random/faults/faults --count "$(amount 150 2000)" --fast 50
}

@test "faults on sockets" {
	test_on sockets random/faults/faults --seed 10000 --count "$(amount 15 2000)" --fast 30
}

@test "faults on rxd" {
	test_on rxd random/faults/faults --seed 20000 --count "$(amount 15 2000)" --fast 30
}

@test "faults on a trunk of many streams, on sockets" {
	test_on sockets random/faults/faults --seed 30000 --count "$(amount 8 2000)" --streams 8 --fast 25
}

@test "faults on a trunk of many streams, on rxd" {
	only_when_long
	test_on rxd random/faults/faults --seed 40000 --count 2000 --streams 8 --fast 25
}

@test "faults on a plain trunk of many streams, on libfabric's tcp provider" {
	only_when_long
	FABSOCK_ENCRYPT=off test_on ofi:tcp random/faults/faults --seed 70000 --count 2000 --streams 8 --fast 25
}
