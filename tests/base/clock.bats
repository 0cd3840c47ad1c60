#!/usr/bin/env bats
# libfabric and the providers, in a program whose clocks stand still.

load ../rig/rig

@test "a stream gets onto sockets while libc's clocks stand still" {
	on sockets legacy/legacy stand_still
}

@test "a stream gets onto libfabric's tcp provider while libc's clocks stand still" {
	on ofi:tcp legacy/legacy stand_still
}
