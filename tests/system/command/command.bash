# Shared by the suites of the fabsock command.

load ../../lib/helpers

PEER=$SOURCE/tests/system/command/peer.py
CONFINE=(/usr/bin/python3 "$SOURCE/tests/system/command/confine.py")
PUBLIC=

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	PORT=$(free_port)
	# shellcheck disable=SC2034 # for the suites
	CLIENT=(python3 "$PEER" client "$PORT")
	# The interpreter itself, because a launcher script would start more programs.
	PATH=/usr/bin:$PATH
}

teardown() {
	stop_all
	rm -rf "${PUBLIC:-}"
}

fabsock() {
	limited env ${SANITIZER_RUNTIME:+LD_PRELOAD="$SANITIZER_RUNTIME"} "$FABSOCK" "$@"
}

# serve [NAME=VALUE...]: an echo server under the preload, or without it for LD_PRELOAD=. It runs $ON_ACCEPT.
# shellcheck disable=SC2120 # the suites pass settings
serve() {
	start_preloaded server "$@" python3 "$PEER" server "$PORT" "${ON_ACCEPT:-}"
	# shellcheck disable=SC2034 # for the suites
	SERVER=$STARTED
	wait_for_port "$PORT"
}

# serve_confined RESTRICTIONS: the same under a filter of confine.py.
serve_confined() {
	start server "${CONFINE[@]}" "$1" env LD_PRELOAD="$PRELOAD" python3 "$PEER" server "$PORT"
	wait_for_port "$PORT"
}

# hold CODE [NAME=VALUE...]: a client under the preload that runs the code and then waits, with its id in $STARTED.
hold() {
	start_preloaded client "${@:2}" "${CLIENT[@]}" "$1"$'\nhold()'
	wait_until grep -q holding client.log
}

# as_nobody: sets $NOBODY to what runs a command as another user, and $PUBLIC to a copy of fabsock that it can read.
as_nobody() {
	((EUID == 0)) || skip "changing the user needs root"
	NOBODY=(setpriv --reuid nobody --regid nogroup --clear-groups)
	PUBLIC=$(mktemp -d /tmp/fabsock-test.XXXXXX)
	install -D "$FABSOCK" "$PUBLIC/bin/fabsock"
	install -D "$PRELOAD_LIBRARY" "$PUBLIC/lib/libfabsock-preload.so"
	install "$PEER" "$PUBLIC"
	chmod -R a+rX "$PUBLIC"
	export NOBODY
}

# Puts the server in one network namespace, and what starts later in another.
serve_on_another_host() {
	root_hosts_up
	export PEER_ADDRESS=$SERVER_IP FABSOCK_KEY_FILE=$PWD/key
	enter client
	fabsock keygen
	within server serve
}

# says PID PATTERN: one of the process's streams has a reason that matches.
says() {
	"$FABSOCK" status --json "$1" | jq -e --arg pattern "^($2)\$" 'any(.reason | test($pattern))'
}
