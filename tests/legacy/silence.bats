#!/usr/bin/env bats
# Silent peers and counters on the fabrics. legacy.bats runs the same scenarios on kernel TCP and on shm.

load ../rig/rig

@test "silent peers, departures and counters on sockets" {
	on sockets legacy/legacy silence.c departures.c counters.c proofs.c
}

@test "last words and timeouts on rxd" {
	on rxd legacy/legacy last_words last_bytes_of_a_killed_peer_take user_timeout_fires
}
