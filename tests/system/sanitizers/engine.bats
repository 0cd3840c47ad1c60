#!/usr/bin/env bats
# A little of each of the engine's suites, for make check-engine under AddressSanitizer and UndefinedBehaviorSanitizer.

load ../../lib/runs

@test "the C scenarios" {
	test_on shm scenarios/scenarios
}

@test "the conformance cases on shm" {
	bats --filter 'passes on shm' "$SOURCE/tests/scenarios/conformance/conformance.bats"
}

@test "random scripts" {
	test_on shm random/differential/differential --count 300 --fast 10
}

@test "threaded scripts on shm" {
	test_on shm random/threaded/threaded --count 1000
}

@test "threaded scripts on a fabric" {
	test_on sockets random/threaded/threaded --count 100 --mortal 0
	test_on rxd random/threaded/threaded --count 20 --mortal 0 --streams 8
}

@test "faults" {
	test_on shm random/faults/faults --count 30 --fast 30
}
