#!/usr/bin/env bats
# fabsock metrics by service. see.bats has those of single processes.

load command
load ../../lib/machine
load ../programs/postgres

scrape() {
	fabsock metrics --output "$PWD/fabsock.prom"
}

# total PATTERN: the sum of the last scrape's samples that match.
total() {
	awk -v pattern="$1" '$0 ~ pattern && !/^#/ { sum += $NF } END { printf "%.0f\n", sum }' fabsock.prom
}

# comes_to PATTERN TOTAL
comes_to() {
	scrape && assert_equal "$(total "$1")" "$2"
}

series() {
	sed 's/ [0-9]*$//' fabsock.prom
}

# With a process for each connection, which runs the code and then echoes.
serve_by_fork() {
	start_preloaded server "${@:2}" python3 "$PEER" forker "$PORT" "${1:-}"
	wait_for_port "$PORT"
}

@test "short PostgreSQL sessions between two scrapes add their bytes, and no series" {
	need initdb postgres psql pgbench promtool
	as_nobody
	private_machine
	local WORK=$PUBLIC before server='program="postgres",role="server",port="'$PORT'"'
	export PGPORT=$PORT
	make_cluster "$PRELOAD_LIBRARY"
	start postgres "${AS_POSTGRES[@]}" env LD_PRELOAD="$SANITIZER_RUNTIME $WORK/libfabsock-preload.so" \
		postgres -D "$WORK/data"
	wait_until grep -qs "ready to accept" postgres.log
	scrape
	grep -Fx "fabsock_handbacks_total{$server,reason=\"link-failed\"} 0" fabsock.prom
	assert_equal "$(total '^fabsock_bytes_total')" 0
	series >idle

	before=$(interface_bytes)
	echo "select repeat('x', 5000)" >query.sql
	for _ in {1..10}; do
		preloaded pgbench -n -t 2000 -f "$PWD/query.sql" >/dev/null
	done
	assert_off_kernel 100000000 "$before"
	wait_until comes_to '^fabsock_streams' 0
	# A query and its answer have 5,094 bytes, and a session's start a few hundred.
	assert_below $((20000 * 5094)) "$(total "^fabsock_bytes_total.$server")"
	assert_below "$(total "^fabsock_bytes_total.$server")" $((20000 * 5094 + 20000))
	assert_below 50000000 "$(total '^fabsock_bytes_total.*"shm"')"
	assert_below 9 "$(total '^fabsock_upgrades_total.*"shm"')"
	series | grep -v handbacks | diff - <(grep -v handbacks idle)

	series >busy
	echo '\sleep 600 s' >sleep.sql
	start sessions pgbench -n -c 30 -f "$PWD/sleep.sql"
	wait_until comes_to "^fabsock_streams.$server" 30
	series | diff - busy
	promtool check metrics <fabsock.prom
}

@test "a server's total has every byte of its children once, however they end" {
	private_machine
	serve_by_fork
	preloaded "${CLIENT[@]}" 'exchange(sock, 3)'
	preloaded FABSOCK_TEST_CHURN=2000 "${CLIENT[@]}" 'exchange(sock, 5000)'
	preloaded "${CLIENT[@]}" 'exchange(sock, 5000); os.kill(os.getpid(), 9)' || true
	wait_until comes_to '^fabsock_bytes_total.*"server"' 20006000
	assert_below 0 "$(total '^fabsock_bytes_total.*"shm"')"

	# The last exchange comes late enough to have all before it counted.
	preloaded "${CLIENT[@]}" 'exchange(sock, 5000); time.sleep(0.5); exchange(sock, 1); sock.sendall(b"die"); sock.recv(1)'
	scrape
	assert_below 30005999 "$(total '^fabsock_bytes_total.*"server"')"
	assert_below "$(total '^fabsock_bytes_total.*"server"')" 30008004
	grep -q killing server.log
}

@test "totals stay when one of a program's instances ends, and two runs at once count nothing twice" {
	private_machine
	serve_by_fork
	hold 'exchange(sock, 10)'
	local first=$STARTED runs=() clients='^fabsock_bytes_total.*"client",port="'$PORT
	hold 'exchange(sock, 1)'
	wait_until comes_to "$clients" 22000
	stop "$first"
	comes_to "$clients" 22000
	hold 'exchange(sock, 2)'
	wait_until comes_to '^fabsock_bytes_total.*"server"' 26000
	for _ in {1..4}; do
		scrape 3>&- &
		runs+=($!)
	done
	wait "${runs[@]}"
	comes_to "$clients" 26000
	assert_equal "$(stat -c %a fabsock.prom.state) $(echo fabsock.prom*)" "600 fabsock.prom fabsock.prom.state"
	fabsock metrics --processes | grep -c '^fabsock_process_info{pid=' | grep -x 5
}

@test "a state file that is damaged starts again, and what is no state file is left alone" {
	private_machine
	serve_by_fork
	preloaded "${CLIENT[@]}" 'exchange(sock, 1)'
	wait_until comes_to '^fabsock_bytes_total' 2000
	cp fabsock.prom.state sound
	for size in 5 24 100 $(($(stat -c %s sound) - 1)); do
		head -c "$size" sound >fabsock.prom.state
		run -0 scrape
		assert_contains "$output" "is damaged"
		comes_to '^fabsock_bytes_total' 2000
	done
	printf '\377' | dd of=fabsock.prom.state bs=1 seek=120 conv=notrunc status=none
	run -0 scrape
	assert_contains "$output" "is damaged"

	echo precious >other
	ln -s other link
	mkfifo fifo
	for file in other link fifo; do
		run -1 fabsock metrics --state "$PWD/$file"
		assert_contains "$output" "$PWD/$file"
	done
	assert_equal "$(<other)" precious
	run -2 fabsock metrics --state sound --processes
}

@test "a full disk leaves the last metrics, and a full /dev/shm changes nothing" {
	private_machine
	mkdir small
	limited mount -t tmpfs -o size=64k small "$PWD/small"
	limited mount -t tmpfs -o size=4k full /dev/shm
	limited sh -c 'head -c 4096 /dev/zero >/dev/shm/filler'
	serve_by_fork
	fabsock metrics --output "$PWD/small/out"
	limited sh -c "cat /dev/zero >'$PWD/small/filler'" || true
	preloaded "${CLIENT[@]}" 'exchange(sock, 1000)'
	run -1 fabsock metrics --output "$PWD/small/out"
	assert_contains "$output" "No space left"
	assert_equal "$(limited ls "$PWD/small" | xargs)" "filler out out.state"
	limited grep -q '^fabsock_process_info' "$PWD/small/out"
	wait_until comes_to '^fabsock_bytes_total' 2000000
}

@test "a child that overwrites the counters harms neither its server nor the other programs' metrics" {
	need promtool
	private_machine
	serve_by_fork 'for line in open("/proc/self/maps"):
    if "rw-s" in line and "/dev/zero" in line:
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if end - start > 40000 and ctypes.c_uint32.from_address(start + 8).value == 1 << 16 | address[1]:
            ctypes.memmove(start, os.urandom(end - start), end - start); print("overwritten", flush=True)'
	preloaded "${CLIENT[@]}" 'heat(sock)'
	grep -q overwritten server.log
	hold 'ctypes.CDLL(None).prctl(15, b"client", 0, 0, 0); heat(sock)'
	scrape
	promtool check metrics <fabsock.prom
	assert_equal "$(total '^fabsock_upgrades_total.program="client"')" 1
}

@test "ports beyond the limit, and names that make one label, are added up" {
	private_machine
	serve_by_fork
	hold 'ctypes.CDLL(None).prctl(15, b"a\xfe", 0, 0, 0); exchange(sock, 1)'
	hold 'ctypes.CDLL(None).prctl(15, b"a\xff", 0, 0, 0); exchange(sock, 1)
for _ in range(100):
    with socket.create_server(("127.0.0.1", 0)) as each, socket.create_connection(each.getsockname()) as caller:
        caller.send(b"x")'
	wait_until comes_to '^fabsock_bytes_total.program="a' 4100
	assert_equal "$(series | sort | uniq -d)" ""
	assert_equal "$(grep -c '^fabsock_bytes_total.program="a.*"kernel"' fabsock.prom)" 31
	assert_equal "$(total '^fabsock_bytes_total.*port="other"')" 86
}

@test "the alert rules are valid, and fire" {
	need promtool
	promtool check rules "$SOURCE/systemd/alerts.yml"
	promtool test rules "$SOURCE/tests/system/command/alerts_test.yml"
}
