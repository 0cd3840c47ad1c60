#!/usr/bin/env bats
# The conformance cases between two containers.

load ../../lib/helpers
load pods

setup() {
	pods_up
}

teardown() {
	pods_down
}

cases() {
	sed -n '/^@case/{n;s/^def \([a-z_0-9]*\).*/\1/p}' "$SOURCE"/tests/scenarios/conformance/cases/*.py
}

@test "every conformance case passes on shm between namespaces and users, behind DNAT" {
	export FABSOCK_TRANSPORT=shm CONFORMANCE_ADDRESS=$SERVER_IP
	# Unbuffered, the runners would mix their lines.
	unset PYTHONUNBUFFERED
	DEADLINE=600 run limited xargs -P 6 -n 6 python3 "$SOURCE/tests/scenarios/conformance/run" --cases "$SOURCE/tests/system/containers/conformance" \
		--preload "$PRELOAD_LIBRARY" --require-fast --timeout 120 < <(cases)
	grep -v '^ok ' <<<"$output"
	assert_equal "$status" 0
	assert_equal "$(awk '$1 == "ok" { print $2 }' <<<"$output" | sort -u)" "$(cases | sort)"
}
