# Runs cases in the form of tests/scenarios/conformance on $PRELOAD_LIBRARY.
# shellcheck shell=bash disable=SC2154 # run sets $output and $status

CONFORMANCE=$SOURCE/tests/scenarios/conformance

# cases_in FILE...: their names.
cases_in() {
	sed -n '/^@case/{n;s/^def \([a-z_0-9]*\).*/\1/p}' "$@"
}

# conforms_on TRANSPORT [OPTION...]: every conformance case. They mostly wait, so several run at a time.
conforms_on() {
	local names
	names=$(cases_in "$CONFORMANCE"/cases/*.py | sort)
	export FABSOCK_TRANSPORT=$1 CONFORMANCE_HEAT_SECONDS=30
	# Unbuffered, the runners would mix their lines.
	unset PYTHONUNBUFFERED
	DEADLINE=600 run limited xargs -P "${RUNNERS:-4}" -n 6 python3 "$CONFORMANCE/run" --preload "$PRELOAD_LIBRARY" \
		--require-fast --timeout 120 "${@:2}" < <(cases_in "$CONFORMANCE"/cases/*.py)
	grep -v '^ok ' <<<"$output"
	assert_equal "$status" 0
	assert_equal "$(awk '$1 == "ok" { print $2 }' <<<"$output" | sort -u)" "$names"
}
