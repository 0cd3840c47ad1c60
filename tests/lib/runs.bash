# Shared by the suites whose programs start their own processes under the preload. LONG=1 chooses the long runs.

load "${BASH_SOURCE[0]%/*}/helpers"

# amount SHORT LONG
amount() {
	if [[ ${LONG:-} ]]; then echo "$2"; else echo "$1"; fi
}

only_when_long() {
	[[ ${LONG:-} ]] || skip "make check-long runs it"
}

# test_on TRANSPORT PROGRAM [ARGUMENT...]: gives the program the preload to use, and shows its last line.
# If the test fails, its log has the command and all that went wrong.
# shellcheck disable=SC2154 # run sets $output, $lines and $status
test_on() {
	local -x FABSOCK_TRANSPORT=$1
	local command=("$BUILD/tests/$2" --preload "$PRELOAD" "${@:3}")
	echo "$(env | grep '^FABSOCK_' | sort | tr '\n' ' ')${command[*]}"
	DEADLINE=$(amount 300 7200) run limited "${command[@]}"
	grep -v '^ok ' <<<"$output"
	echo "exit status $status"
	echo "# ${lines[-1]}" >&3
	((status == 0))
}
