#!/usr/bin/env bats
# libfabric and the providers, in a program whose clocks stand still.

load ../lib/runs

@test "a stream gets onto sockets while libc's clocks stand still" {
	test_on sockets scenarios/scenarios stand_still
}

@test "a stream gets onto libfabric's tcp provider while libc's clocks stand still" {
	test_on ofi:tcp scenarios/scenarios stand_still
}
