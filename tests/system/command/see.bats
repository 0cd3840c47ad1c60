#!/usr/bin/env bats
# fabsock metrics, the views of fabsock status, and fabsock doctor --pid.

load command

# A quote, a backslash, a line feed, an escape, a letter of two bytes, and a byte that is no UTF-8.
RENAME='ctypes.CDLL(None).prctl(15, b"a\"b\\c\n\x1b\xc3\xa9\xff", 0, 0, 0)'

# metric PID PATTERN
metric() {
	fabsock metrics "$1" | awk -v pattern="$2" '$0 ~ pattern && !/^#/ { print $NF }'
}

has_no_table() {
	[[ $(readlink "/proc/$1"/fd/*) != *fabsock-status* ]]
}

@test "metrics count every byte once, and outlast the streams" {
	serve
	hold 'heat(sock); exchange(sock, 1000)'
	local total
	total=$(fabsock status --json "$SERVER" | jq '.[0] | .fast_bytes + .kernel_bytes')
	stop "$STARTED"
	wait_until has_no_table "$SERVER"
	assert_equal $(($(metric "$SERVER" 'bytes_total.*"shm"') + $(metric "$SERVER" 'bytes_total.*"kernel"'))) "$total"
	assert_below 1999999 "$(metric "$SERVER" 'bytes_total.*"shm"')"
	assert_equal "$(metric "$SERVER" 'upgrades_total.*"shm"')" 1
}

@test "connections that follow each other share one table" {
	serve
	preloaded "${CLIENT[@]}" 'import glob; tables = set(); heat(sock)
for _ in range(5):
    links = [link for link in glob.glob("/proc/self/fd/*") if os.path.exists(link)]
    tables |= {os.stat(link).st_ino for link in links if "fabsock-status" in os.path.realpath(link)}
    sock.close(); sock = socket.create_connection(address); heat(sock)
assert 0 < len(tables) < 5, tables'
}

@test "counters only rise while streams come and go" {
	serve
	start_preloaded client FABSOCK_TEST_CHURN=3000 "${CLIENT[@]}" \
		$'while True:\n with socket.create_connection(address) as each: exchange(each, 1000)'
	for _ in {1..100}; do "$FABSOCK" metrics "$SERVER"; done >samples
	awk '/^fabsock_[a-z]*_total/ { if ($2 < last[$1]) { print; exit 1 } last[$1] = $2 }' samples
	grep -E '^fabsock_bytes_total.*"shm"} [1-9]' samples
}

@test "a process's name stays text in metrics, JSON and tables" {
	serve
	hold "$RENAME; heat(sock)"
	fabsock status --json "$STARTED" | jq -e '.[0].program == "a\"b\\c\n\u001b\u00e9\ufffd"'
	run -0 fabsock status "$STARTED"
	assert_contains "${lines[1]}" 'a"b\c??é? '
	fabsock metrics --output fabsock.prom "$STARTED" "$SERVER"
	assert_equal "$(echo fabsock.prom*) $(stat -c %A fabsock.prom | cut -c 2-3)" "fabsock.prom rw"
	grep -F 'program="a\"b\\c\n�é�",path="shm"' fabsock.prom
	need promtool
	promtool check metrics <fabsock.prom
}

# matches COUNT OPTION...
matches() {
	assert_equal "$(fabsock status --json "${@:2}" "$SERVER" "$STARTED" | jq length)" "$1"
}

@test "status filters, adds up, and shows queue, age and memory" {
	serve
	hold 'heat(sock); quiet = socket.create_connection(address); exchange(quiet, 1)'
	matches 4 --port "1-9,$PORT" --program python3
	matches 0 --port 1
	matches 0 --program python
	matches 2 --path shm
	matches 2 --reason Not-Busy,idle
	run -2 fabsock status --reason slow
	assert_contains "$output" slow-reader
	fabsock status --json --path shm "$STARTED" | jq -e '.[0] | .queue == 0 and .memory >= 8192 and .age > 0 and .age < 600'
	fabsock status --json --summary "$SERVER" "$STARTED" |
		jq -e 'map([.streams, .path, .reason]) == [[2, "shm", "none"], [2, "kernel", "not-busy"]] and .[1].kernel_bytes == 4000'
	run -0 fabsock status --summary "$SERVER"
	[[ ${lines[2]} =~ ^\ +1\ kernel\ .*not-busy:\  ]]
}

queues() {
	fabsock status --json --path shm "$STARTED" | jq -e '.[0].queue >= 1000'
}

@test "status shows the bytes that wait on a link" {
	serve
	# Bytes that nobody reads go to the kernel, so the client stays one answer behind.
	start_preloaded client "${CLIENT[@]}" 'heat(sock); sock.sendall(MESSAGE); import time
while True: exchange(sock, 1); time.sleep(0.02)'
	wait_until queues
}

@test "status lists processes with their version and settings, from the file too" {
	echo 'idle = 7' >settings
	serve FABSOCK_CONFIG="$PWD/settings" FABSOCK_KEY_FILE='/a "b"'
	fabsock status --processes --json "$SERVER" | jq -e --arg version "$(fabsock --version | cut -d ' ' -f 2)" '.[0] |
		.version == $version and .state == "on" and .streams == 0 and
		.settings.FABSOCK_IDLE == "7" and .settings.FABSOCK_KEY_FILE == "/a \"b\""'
	run -0 fabsock status --processes "$SERVER"
	assert_contains "${lines[1]}" FABSOCK_IDLE=7
}

@test "a child that only holds its parent's sockets has no rows" {
	serve
	hold $'heat(sock); quiet = socket.create_connection(address); exchange(quiet, 1)\ngone = socket.create_connection(address); exchange(gone, 1)\nif not os.fork(): time.sleep(600)\ngone.close()'
	local child
	child=$(pgrep -P "$STARTED")
	fabsock status --json --port "$PORT" | jq -e "length == 5 and all(.pid != $child)"
	assert_equal "$(fabsock status --json "$child")" "[]"
	assert_equal "$(metric "$child" 'bytes_total.*"shm"')" 0
}

@test "status finds the streams of a process whose connections keep changing" {
	serve
	hold 'exchange(sock, 1)'
	start_preloaded changing "${CLIENT[@]}" $'sock.close(); streams = []
while True:
    streams = streams[-3:] + [socket.create_connection(address)]
    exchange(streams[-1], 200)
    print("holding", flush=True)'
	wait_until grep -q holding changing.log
	for _ in {1..3}; do
		fabsock status --json --port "$PORT" | jq -e "any(.pid == $STARTED)"
	done
}

@test "status works without netlink" {
	serve
	hold 'heat(sock)'
	"${CONFINE[@]}" netlink "$FABSOCK" status --json "$STARTED" | jq -e 'map(.path) == ["shm"]'
}

# finds PID TEXT: doctor comes to see a problem with the process, and says that.
finds() {
	local report
	! report=$(fabsock doctor --pid "$1") && echo "$report" && [[ $report == *"$2"* ]]
}

@test "doctor --pid passes an accelerated process, and names the switch" {
	serve FABSOCK_IDLE=60
	hold 'heat(sock)'
	run -0 fabsock doctor --pid "$SERVER"
	assert_contains "$output" "1 of 1 are on a fast path"
	assert_contains "$output" FABSOCK_IDLE=60
	fabsock off "$SERVER"
	finds "$SERVER" "mend: fabsock on $SERVER"
	finds 2147483647 "does not exist"
}

@test "doctor --pid finds a library that is not loaded, here or at the peer" {
	serve LD_PRELOAD=
	finds "$SERVER" "shows no LD_PRELOAD"
	hold 'chatter(sock)'
	wait_until finds "$STARTED" "it is process $SERVER, python3, which does not run under fabsock"
	start missing env LD_PRELOAD="$PWD/libfabsock-preload.so" sleep 600
	wait_until finds "$STARTED" "file system has no $PWD/libfabsock-preload.so"
}

@test "doctor --pid knows a static program" {
	echo 'int pause(void); int main(void) { return pause(); }' | "${CC:-cc}" -static -xc - -o static ||
		skip "no static program can be built"
	start_preloaded static ./static
	wait_until finds "$STARTED" "is statically linked"
}

@test "doctor --pid finds settings, sandboxes and namespaces" {
	start_preloaded refused FABSOCK_SPIN=soon sleep 600
	wait_until finds "$STARTED" 'FABSOCK_SPIN: "soon" is not valid'
	start_preloaded kernel FABSOCK_TRANSPORT=kernel sleep 600
	wait_until finds "$STARTED" "turns acceleration off"
	isolate
	serve_confined memfd
	local confined=$STARTED
	hold 'chatter(sock)'
	# shellcheck disable=SC2034 # for the helpers
	INSIDE=()
	wait_until finds "$confined" "a sandbox denies"
	[[ ! ${HOSTS[isolated]:-} ]] || finds "$confined" "another network namespace"
}

@test "doctor tells another user's key from an open one, and an unreadable one from none" {
	as_nobody
	export FABSOCK_KEY_FILE=$PUBLIC/key FABSOCK_TRANSPORT=shm
	fabsock keygen
	run -1 "${NOBODY[@]}" "$PUBLIC/bin/fabsock" doctor
	assert_contains "$output" "may not open the key file"
	eval "$(sed -n 's/.*mend: \(sudo chown .*\), and.*/\1/p' <<<"$output" | sed 's/sudo //g')"
	run -0 "${NOBODY[@]}" "$PUBLIC/bin/fabsock" doctor
	chown nobody "$PUBLIC/key"
	chmod 600 "$PUBLIC/key"
	run -1 fabsock doctor
	assert_contains "$output" "belongs to neither the process's user nor root"
	[[ $output != *chmod* ]]
}
