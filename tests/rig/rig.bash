# Shared by the suites whose programs start their own processes under the preload. LONG=1 chooses the long runs.

load ../helpers

# amount SHORT LONG
amount() {
	if [[ ${LONG:-} ]]; then echo "$2"; else echo "$1"; fi
}

only_when_long() {
	[[ ${LONG:-} ]] || skip "make check-long runs it"
}

# on TRANSPORT PROGRAM [ARGUMENT...]: gives the program the preload to use, and shows its last line.
# shellcheck disable=SC2154 # run sets $output, $lines and $status
on() {
	FABSOCK_TRANSPORT=$1 DEADLINE=$(amount 300 7200) run limited "$BUILD/tests/$2" --preload "$PRELOAD" "${@:3}"
	grep -v '^ok ' <<<"$output"
	echo "# ${lines[-1]}" >&3
	((status == 0))
}
