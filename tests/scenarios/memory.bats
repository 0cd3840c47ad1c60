#!/usr/bin/env bats
# A program's limits on memory are its own to spend.

load ../lib/runs

@test "the memory scenarios pass on kernel TCP" {
	limited "$BUILD/tests/scenarios/memory"
}

@test "the memory scenarios pass on shm" {
	test_on shm scenarios/memory
}
