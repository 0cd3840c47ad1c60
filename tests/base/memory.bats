#!/usr/bin/env bats
# A program's limits on memory are its own to spend.

load ../rig/rig

@test "the memory scenarios pass on kernel TCP" {
	limited "$BUILD/tests/base/memory"
}

@test "the memory scenarios pass on shm" {
	on shm base/memory
}
