#!/usr/bin/env bats
# Language runtimes, shells and relays, unmodified and with the default settings.

load programs

assert_pinger_is_fast() {
	local before
	before=$(interface_bytes)
	run -0 limited "$FABSOCK" run --upgrade-after 1 --upgrade-wait 10000 -- ./pinger "$PORT"
	assert_equal "$output" "160000 bytes came back"
	assert_off_kernel 320000 "$before"
}

serve_eagerly() {
	serve server FABSOCK_UPGRADE_AFTER=1 FABSOCK_UPGRADE_WAIT=10000 python3 "$HERE/echo.py" server "$PORT"
}

@test "Python's asyncio echoes, while it starts subprocesses" {
	assert_echoes python3 "$HERE/echo.py"
}

@test "Node echoes" {
	need node
	assert_echoes node "$HERE/echo.js"
}

@test "a Node cluster's workers echo, on connections that the primary passed to them" {
	need node
	WORKERS=2 assert_echoes node "$HERE/echo.js"
}

@test "gRPC answers calls" {
	/usr/bin/python3 -c 'import grpc' || skip "python3-grpcio is not installed"
	assert_echoes /usr/bin/python3 "$HERE/echo_grpc.py"
}

@test "Java NIO echoes, and a blocked read can be interrupted" {
	need java javac
	javac -d . "$HERE/Echo.java"
	assert_echoes java -XX:-UsePerfData -cp . Echo
}

@test "a JVM's streams leave the kernel again after its threads have run subprocesses" {
	need java javac
	javac -d . "$HERE/Echo.java"
	serve server python3 "$HERE/echo.py" server "$PORT"
	for mechanism in POSIX_SPAWN VFORK; do
		before=$(interface_bytes)
		assert_equal "$(preloaded java -XX:-UsePerfData -Dsubprocess=true \
			-Djdk.lang.Process.launchMechanism=$mechanism -cp . Echo client "$PORT")" "40960000 bytes came back"
		assert_off_kernel 81920000 "$before"
	done
}

@test "PHP shares a stream between its core and a deep-bound extension" {
	need php
	php -m | grep -qx sockets || skip "PHP lacks its sockets extension"
	serve server python3 "$HERE/echo.py" server "$PORT"
	assert_equal "$(preloaded php "$HERE/echo.php" "$PORT")" "40960000 bytes came back"
	assert_off_kernel 81920000
}

@test "a program built with a sanitizer starts, and leaves the kernel" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "the library has a sanitizer of its own"
	serve_eagerly
	for sanitizer in address leak thread; do
		"${CC:-cc}" -fsanitize=$sanitizer -o pinger "$HERE/pinger.c" && limited ./pinger "$PORT" ||
			skip "the $sanitizer sanitizer does not work here"
		assert_pinger_is_fast
	done
}

@test "a program with its own copy of the loader's _r_debug leaves the kernel" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "with an interposer behind the library, it stays on the kernel"
	printf '#include <link.h>\nvoid *first_object(void) { return _r_debug.r_map; }\n' >debug.c
	"${CC:-cc}" -fno-pie -no-pie -o pinger "$HERE/pinger.c" debug.c
	serve_eagerly
	assert_pinger_is_fast
}

@test "of two copies of the library, the first serves the process" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer allows each global only once"
	cp "$PRELOAD_LIBRARY" first.so
	"${CC:-cc}" -o pinger "$HERE/pinger.c"
	serve_eagerly
	LD_PRELOAD=$PWD/first.so assert_pinger_is_fast
}

@test "socat forks for each client and relays through a program" {
	need socat
	random_file file 64
	serve socat socat -t 60 "TCP-LISTEN:$PORT,bind=127.0.0.1,fork" EXEC:cat
	for _ in 1 2; do
		assert_equal "$(preloaded socat -t 60 - "TCP:127.0.0.1:$PORT" <file | cksum)" "$(cksum <file)"
	done
	assert_off_kernel $((4 * 64 << 20))
}

@test "socat gives the connection itself to a program, which stays on kernel TCP" {
	need socat
	random_file file 16
	serve socat socat "TCP-LISTEN:$PORT,bind=127.0.0.1,fork" EXEC:cat,nofork
	limited "$FABSOCK" run --report -- socat -t 60 - "TCP:127.0.0.1:$PORT" <file >copy 2>report
	cmp file copy
	assert_contains "$(<report)" "kernel         1 stream"
}

# shows_reason PID REASON
shows_reason() {
	"$FABSOCK" status --json | jq -e --argjson pid "$1" --arg reason "$2" \
		'any(.. | objects; .pid == $pid and .reason == $reason)'
}

@test "status says that a busy socket came by exec, or from a sender that keeps it" {
	need jq
	serve server python3 "$HERE/echo.py" server "$PORT"
	for way in exec passed; do
		start_preloaded "$way" python3 "$HERE/heir.py" "$way" "$PORT"
		wait_until test -s "$way.pid"
		wait_until shows_reason "$(<"$way.pid")" "$way"
	done
}

@test "bash talks through /dev/tcp, and then lets a program read on" {
	serve server python3 "$HERE/echo.py" server "$PORT"
	# shellcheck disable=SC2016 # for the inner shell
	run -0 limited "$FABSOCK" run --report -- bash -ec '
		exec 7<>"/dev/tcp/127.0.0.1/$PORT"
		for ((count = 0; count < 2000; count++)); do
			echo "line $count" >&7
			read -r -u 7 line
			[[ $line == "line $count" ]]
		done
		seq 1000 >&7
		head -n 1000 <&7 | cksum'
	assert_equal "${lines[0]}" "$(seq 1000 | cksum)"
	assert_contains "$output" "1 stdio: "
	assert_contains "$output" "1 exec: "
}

@test "a static program gets a warning, and talks to a preloaded server on kernel TCP" {
	"${CC:-cc}" -static -o pinger "$HERE/pinger.c"
	serve server python3 "$HERE/echo.py" server "$PORT"
	run -0 limited "$FABSOCK" run --report -- ./pinger "$PORT"
	assert_contains "${lines[0]}" "./pinger is statically linked"
	assert_equal "${lines[1]}" "160000 bytes came back"
	assert_contains "${lines[2]}" "no program loaded the library"
	assert_below 320000 "$(interface_bytes)"
}

# Go's servers listen so since 1.24.
@test "a plain client of an MPTCP listener is fast" {
	python3 -c 'import socket; socket.socket(proto=socket.IPPROTO_MPTCP)' || skip "this kernel has no MPTCP"
	local before
	before=$(interface_bytes)
	preloaded python3 -c '
import socket
listener = socket.socket(proto=socket.IPPROTO_MPTCP)
listener.bind(("127.0.0.1", 0))
listener.listen()
client, (server, _) = socket.create_connection(listener.getsockname()), listener.accept()
for number in range(100000):
    message = b"%200d" % number
    client.sendall(message)
    assert server.recv(200, socket.MSG_WAITALL) == message'
	assert_off_kernel 20000000 "$before"
}
