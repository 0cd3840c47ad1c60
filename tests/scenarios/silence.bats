#!/usr/bin/env bats
# Silent peers and counters on the fabrics. scenarios.bats runs the same scenarios on kernel TCP and on shm.

load ../lib/runs

@test "silent peers, departures and counters on sockets" {
	test_on sockets scenarios/scenarios silence.c departures.c counters.c proofs.c
}

@test "last words and timeouts on rxd" {
	test_on rxd scenarios/scenarios last_words last_bytes_of_a_killed_peer_take user_timeout_fires
}
