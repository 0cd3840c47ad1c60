# conforms_on TRANSPORT: runs the conformance cases on $PRELOAD_LIBRARY. They mostly wait, so several run at a time.
# shellcheck shell=bash disable=SC2154 # run sets $output and $status

cases() {
	sed -n '/^@case/{n;s/^def \([a-z_0-9]*\).*/\1/p}' "$SOURCE"/tests/scenarios/conformance/cases/*.py
}

conforms_on() {
	export FABSOCK_TRANSPORT=$1 CONFORMANCE_HEAT_SECONDS=30
	# Unbuffered, the runners would mix their lines.
	unset PYTHONUNBUFFERED
	DEADLINE=600 run limited xargs -P 4 -n 6 python3 "$SOURCE/tests/scenarios/conformance/run" --preload "$PRELOAD_LIBRARY" --require-fast \
		--timeout 120 < <(cases)
	grep -v '^ok ' <<<"$output"
	assert_equal "$status" 0
	assert_equal "$(awk '$1 == "ok" { print $2 }' <<<"$output" | sort -u)" "$(cases | sort)"
}
