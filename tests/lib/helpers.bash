# Shared by the bats suites.
# A suite with a teardown of its own calls `stop_all` from it.

bats_require_minimum_version 1.5.0

SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=${BUILD:-$SOURCE/build}
FABSOCK=$BUILD/tools/fabsock
PRELOAD_LIBRARY=$BUILD/preload/.libs/libfabsock-preload.so
PATH=$PATH:/usr/sbin:/sbin

# A sanitized library needs its runtime first in a program that was built without it.
case ${SANITIZERS:-} in
*address*) SANITIZER_RUNTIME=$("${CC:-cc}" -print-file-name=libasan.so) ;;
*thread*) SANITIZER_RUNTIME=$("${CC:-cc}" -print-file-name=libtsan.so) ;;
*) SANITIZER_RUNTIME= ;;
esac
if [[ $SANITIZER_RUNTIME ]]; then
	# To disable core dumps the runtime would call our setrlimit before it can run instrumented code.
	export ASAN_OPTIONS=${ASAN_OPTIONS:-detect_leaks=0:verify_asan_link_order=0:disable_coredump=0}
fi

# The value for LD_PRELOAD.
PRELOAD=${SANITIZER_RUNTIME:+$SANITIZER_RUNTIME:}$PRELOAD_LIBRARY
export SOURCE BUILD FABSOCK PRELOAD PRELOAD_LIBRARY SANITIZER_RUNTIME

# The user's own settings and key must not reach a test.
for setting in "${!FABSOCK_@}"; do
	unset "$setting"
done
export FABSOCK_CONFIG=/dev/null XDG_CONFIG_HOME=$BATS_RUN_TMPDIR/config

# Seconds that anything may take. It is generous because the machine may be loaded.
DEADLINE=${DEADLINE:-60}

# shellcheck source=tests/lib/namespaces.bash
source "$SOURCE/tests/lib/namespaces.bash"

# fail MESSAGE...
fail() {
	echo "$*" >&2
	return 1
}

# need PROGRAM...: skips the test when one is missing.
need() {
	local program
	for program; do
		command -v "$program" >/dev/null || skip "$program is not installed"
	done
}

# Skips the test in a release build, which ignores FABSOCK_TEST_*.
need_hooks() {
	[[ ${CHECKS:-} ]] || skip "the test hooks need configure --enable-checks"
}

# limited COMMAND...: runs it with the deadline.
limited() {
	"${INSIDE[@]}" timeout -k 5 "$DEADLINE" "$@"
}

# preloaded [NAME=VALUE...] COMMAND...: runs it under the preload, with the deadline.
preloaded() {
	limited env LD_PRELOAD="$PRELOAD" "$@"
}

# wait_until COMMAND...: repeats it until it succeeds, or fails at the deadline.
wait_until() {
	local end=$((SECONDS + DEADLINE))
	until "$@"; do
		((SECONDS < end)) || fail "gave up waiting for: $*" || return
		sleep "${POLL_SECONDS:-0.05}"
	done
}

# Prints an unused TCP port. It lies below the ephemeral range, so no outgoing connection takes it meanwhile.
free_port() {
	local port
	while port=$((10000 + SRANDOM % 22000)) && [[ $(ss -Htuan "sport = :$port") ]]; do :; done
	echo "$port"
}

is_listening() {
	[[ $("${INSIDE[@]}" ss -Htln "sport = :$1") ]]
}

# wait_for_port PORT: waits for a listener without connecting to it.
wait_for_port() {
	wait_until is_listening "$1"
}

# start NAME COMMAND...: runs a program in the background, in a process group of its own, and sets $STARTED to its id.
# Its output goes to $BATS_TEST_TMPDIR/NAME.log, which stop_all prints; bats shows that when the test has failed.
start() {
	local folder=${BATS_TEST_TMPDIR:-$BATS_FILE_TMPDIR}
	setsid "${INSIDE[@]}" "${@:2}" >"$folder/$1.log" 2>&1 </dev/null 3>&- &
	STARTED=$!
	echo "$STARTED $1" >>"$folder/started"
}

# start_preloaded NAME [NAME=VALUE...] COMMAND...
start_preloaded() {
	start "$1" env LD_PRELOAD="$PRELOAD" "${@:2}"
}

has_ended() {
	local stat
	! { read -r stat <"/proc/$1/stat"; } 2>/dev/null || [[ ${stat##*) } == Z* ]]
}

# stop ID: ends what `start` began, with its children.
stop() {
	kill -TERM "$1" 2>/dev/null || true
	DEADLINE=10 wait_until has_ended "$1" || true
	kill -KILL -- "-$1" 2>/dev/null || true
	wait "$1" 2>/dev/null || true
}

stop_all() {
	local folder=${BATS_TEST_TMPDIR:-$BATS_FILE_TMPDIR} id name
	touch "$folder/started"
	# Its end would otherwise wait for this machine to reap the orphans that the others leave.
	[[ ! ${MACHINE:-} ]] || stop "$MACHINE"
	while read -r id name; do
		stop "$id"
		echo "--- $name"
		tail -n 30 "$folder/$name.log"
	done < <(tac "$folder/started")
	rm "$folder/started"
	hosts_down
}

teardown() {
	stop_all
}

# Prints the directives that keep nginx's temporary files in the current folder.
nginx_paths() {
	local kind
	for kind in client_body proxy fastcgi uwsgi scgi; do
		echo "${kind}_temp_path $PWD/$kind;"
	done
}

# kernel_bytes PORT: what the kernel's open connections to or from PORT have received, both directions together.
kernel_bytes() {
	"${INSIDE[@]}" ss -Htin "sport = :$1 or dport = :$1" | grep -o 'bytes_received:[0-9]*' |
		awk -F: '{ sum += $2 } END { printf "%.0f\n", sum }'
}

# From here on `limited`, `start` and the like run in a new network namespace, whose loopback counts only this test.
# Where none can be made they run as before, and `assert_off_kernel` skips.
isolate() {
	local user=()
	((EUID == 0)) || user=(-c --keep-caps)
	add_host isolated "${user[@]}" 2>/dev/null || return 0
	enter isolated
}

need_isolation() {
	isolate
	((${#INSIDE[@]})) || skip "no network namespace can be made"
}

# Skips the test where `hosts_up -Ur` or its firewalls would not work.
need_hosts() {
	local why
	need unshare nsenter ip nft
	why=$(hosts_possible) || skip "namespaces with veth and nftables cannot be made here: ${why%%$'\n'*}"
}

# root_hosts_up: two hosts whose processes keep the real root, and so can change their user.
root_hosts_up() {
	((EUID == 0)) || skip "it needs root"
	need unshare nsenter ip
	unshare -n ip link add wire type veth 2>/dev/null || skip "namespaces with veth cannot be made here"
	# shellcheck disable=SC2119 # no user namespace
	hosts_up
}

# interface_bytes [INTERFACE]: what it has sent. Only in a network namespace of the test's own is that the test's.
interface_bytes() {
	"${INSIDE[@]}" cat /proc/net/dev | awk -v name="${1:-lo}:" '$1 == name { print $10 }'
}

# assert_off_kernel BYTES [SINCE]: after `isolate`, loopback has carried less than half of the BYTES that the test has
# moved, headers included. SINCE is an earlier figure from interface_bytes.
assert_off_kernel() {
	((${#INSIDE[@]})) || skip "the results are right, but the kernel's bytes cannot be counted without a namespace"
	local carried=$(($(interface_bytes lo) - ${2:-0}))
	((carried < $1 / 2)) || fail "the kernel carried $carried bytes, of $1"
}

# assert_contains TEXT PART
assert_contains() {
	[[ $1 == *"$2"* ]] || fail "expected \"$2\" in: $1"
}

# assert_equal ACTUAL EXPECTED
assert_equal() {
	[[ $1 == "$2" ]] || fail "expected \"$2\", got \"$1\""
}

# assert_below SMALL LARGE
assert_below() {
	(($1 < $2)) || fail "expected $1 to be below $2"
}
