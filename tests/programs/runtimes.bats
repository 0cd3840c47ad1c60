#!/usr/bin/env bats
# Language runtimes, shells and relays, unmodified and with the default settings.

load programs

@test "Python's asyncio echoes, while it starts subprocesses" {
	assert_echoes python3 "$HERE/echo.py"
}

@test "Node echoes" {
	need node
	assert_echoes node "$HERE/echo.js"
}

@test "Java NIO echoes, and a blocked read can be interrupted" {
	need java javac
	javac -d . "$HERE/Echo.java"
	assert_echoes java -XX:-UsePerfData -cp . Echo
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
	assert_contains "$output" "kernel         1 stream"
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
