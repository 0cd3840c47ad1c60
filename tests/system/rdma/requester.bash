# Reads the lines of `requester.py ask`, which was started under the name `client`.

# shellcheck disable=SC2034 # for the suites
REQUESTER=$SOURCE/tests/system/rdma/requester.py

# said FIELD: of its last line.
said() {
	local requests kernel_bytes paths reasons
	read -r requests kernel_bytes paths reasons < <(grep -E '^[0-9]+ [0-9]+ \S+ \S+$' "$BATS_TEST_TMPDIR/client.log" | tail -n 1)
	echo "${!1}"
}

lines() {
	wc -l <"$BATS_TEST_TMPDIR/client.log"
}

has_lines() {
	(($(lines) >= $1))
}

# run_for SECONDS: by the guest's clock.
run_for() {
	DEADLINE=$((DEADLINE + 2 * $1)) wait_until has_lines $(($(lines) + $1))
}

is_on() {
	[[ $(said paths) == "$1" ]]
}

# is_steady_on PATH: all streams are, and for two seconds their kernel connections carry nothing.
is_steady_on() {
	local before
	is_on "$1" && before=$(said kernel_bytes) && run_for 2 && is_on "$1" && (($(said kernel_bytes) == before))
}

# moves_to PATH
moves_to() {
	wait_until is_steady_on "$1"
}
