#!/usr/bin/env bats
# The conformance cases between two containers.

load pods

@test "every conformance case passes on shm between namespaces and users, behind DNAT" {
	CONFORMANCE_ADDRESS=$SERVER_IP RUNNERS=6 conforms_on shm --cases "$BATS_TEST_DIRNAME/conformance"
}
