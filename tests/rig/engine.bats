#!/usr/bin/env bats
# A little of each of the engine's suites, for make check-engine under AddressSanitizer and UndefinedBehaviorSanitizer.

load rig

@test "the legacy scenarios" {
	on shm legacy/legacy
}

@test "the conformance cases on shm" {
	bats --filter 'passes on shm' "$SOURCE/tests/conformance.bats"
}

@test "random scripts" {
	on shm differential/differential --count 300 --fast 10
}

@test "threaded scripts on shm" {
	on shm differential/threaded --count 1000
}

@test "threaded scripts on a fabric" {
	on sockets differential/threaded --count 100 --mortal 0
	on rxd differential/threaded --count 20 --mortal 0 --streams 8
}

@test "faults" {
	on shm faults/faults --count 30 --fast 30
}
