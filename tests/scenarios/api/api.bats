#!/usr/bin/env bats
# libfabsock.so under rdma-core's own rsocket programs, and beside the preload.

load ../../system/programs/programs

LIBRARY=$BUILD/rstream/socket/.libs/libfabsock.so
API=${SANITIZER_RUNTIME:+$SANITIZER_RUNTIME:}$LIBRARY

# run_pair PROGRAM MODE [PREFIX...]: rstream or riostream, which show a wrong byte only by printing no row.
run_pair() {
	need "$1"
	PORT=$(free_port)
	# The run is short, because ends that only spin crawl on a loaded machine. With a send buffer that is larger than
	# the window, a reader that loses its CPU for 20 ms would send a non-blocking writer back to the kernel.
	local options=(-p "$PORT" -T "$2" -T v -B 131072 -S 65536 -C 16 -I 8)
	export FABSOCK_UPGRADE_WAIT=10000 FABSOCK_LOG=1 FABSOCK_LOG_FILE=$WORK/log
	: >log
	serve server LD_PRELOAD="$API" "$1" -b 127.0.0.1 "${options[@]}"
	run -0 limited env LD_PRELOAD="$API" "${@:3}" "$1" -s 127.0.0.1 "${options[@]}"
	wait_until has_ended "$STARTED"
	wait "$STARTED"
	[[ ${lines[1]} =~ ^custom\ +64k\ +16\ +8\ +16m ]] || fail "$output"
	[[ ${#lines[@]} == 2 || $# -gt 2 ]] || fail "$output"
}

# run_undisturbed PROGRAM MODE [PREFIX...]: sets $SINCE. An end that stands still for a quarter of a second rightly puts
# the stream on the kernel. Such a run must still be right, but only one without that can prove the path.
run_undisturbed() {
	for _ in {1..8}; do
		SINCE=$(interface_bytes)
		run_pair "$@"
		grep -E 'unread|the peer did not answer' log || return 0
	done
	fail "every run went back to the kernel"
}

# assert_on_shm PROGRAM MODE
assert_on_shm() {
	run_undisturbed "$@"
	assert_off_kernel $((16 << 20)) "$SINCE"
}

@test "rstream verifies its data with blocking calls" { assert_on_shm rstream b; }
@test "rstream verifies its data with non-blocking calls" { assert_on_shm rstream n; }
@test "rstream verifies its data with rpoll" { assert_on_shm rstream a; }

@test "riostream verifies its data on shared memory, in each mode" {
	for mode in b n a; do
		assert_on_shm riostream $mode
	done
}

# Loopback carries this transport too. iomap_test reads the kernel's counters of the single connections.
@test "riostream verifies its data on sockets" {
	export FABSOCK_TRANSPORT=sockets
	run_undisturbed riostream n "$FABSOCK" run --report --
	[[ $output =~ sockets\ +3\ streams\ +([0-9]+)\ bytes ]] || fail "$output"
	assert_below $((15 << 20)) "${BASH_REMATCH[1]}"
}

@test "riostream verifies its data between two hosts" {
	need riostream
	need_hosts
	hosts_up -Ur
	local options=(-p "$PORT" -T b -T v -S 65536 -C 4 -I 8)
	"$FABSOCK" keygen key
	export FABSOCK_KEY_FILE=$WORK/key FABSOCK_TRANSPORT=sockets
	within server serve server LD_PRELOAD="$API" riostream -b "$SERVER_IP" "${options[@]}"
	run -0 within client limited env LD_PRELOAD="$API" riostream -s "$SERVER_IP" "${options[@]}"
	[[ ${lines[1]} =~ ^custom\ +64k\ +4\ +8\ +4m ]] || fail "$output"
}

@test "riomap and riowrite work on each bundled transport, and under the preload" {
	local test=$BUILD/tests/scenarios/api/iomap_test
	start alone "$test" alone
	for transport in shm sockets rxd; do
		limited env FABSOCK_TRANSPORT=$transport "$test"
	done
	preloaded "$test"
	wait "$STARTED"
}

@test "rcopy copies a file" {
	need rcopy
	((${#INSIDE[@]})) || skip "rcopy listens on every address, so it runs only in a namespace"
	random_file file 128
	serve server LD_PRELOAD="$API" rcopy -p "$PORT"
	limited env LD_PRELOAD="$API" rcopy file "127.0.0.1:$WORK/copy" -p "$PORT"
	cmp file copy
	assert_off_kernel $((128 << 20))
}

# compile COMPILER...: builds a program against the library in the build tree.
compile() {
	"$@" -Wall -Wextra -Werror ${SANITIZERS:+-fsanitize="$SANITIZERS"} -I "$SOURCE/include" -o program \
		-L "${LIBRARY%/*}" -Wl,-rpath,"${LIBRARY%/*}" -lfabsock
}

@test "the example builds as C++, and runs on shared memory" {
	need g++
	compile g++ -x c++ "$SOURCE/examples/echo.c"
	assert_equal "$(limited ./program)" "100000 round trips over shm"
	assert_off_kernel 800000
}

@test "an rsocket talks to a preloaded peer and to a plain one" {
	local calls=(-Dsocket=rsocket -Dconnect=rconnect -Dwrite=rwrite -Drecv=rrecv -U_FORTIFY_SOURCE)
	compile cc "${calls[@]}" "$HERE/pinger.c"
	serve preloaded python3 "$HERE/echo.py" server "$PORT"
	assert_equal "$(limited ./program "$PORT")" "160000 bytes came back"
	assert_off_kernel 1000000
	PORT=$(free_port)
	serve plain LD_PRELOAD= python3 "$HERE/echo.py" server "$PORT"
	assert_equal "$(limited ./program "$PORT")" "160000 bytes came back"
}

@test "the calls work on each bundled transport" {
	for transport in shm sockets rxd; do
		limited env FABSOCK_TRANSPORT=$transport "$BUILD/tests/scenarios/api/rsocket_test"
	done
}

@test "with the preload as well, there is one engine" {
	run -0 preloaded "$BUILD/tests/scenarios/api/rsocket_test"
	assert_contains "$output" "libc_calls_share_the_engine"
}

@test "the library exports the header's calls, without versions, and nothing else" {
	assert_equal "$(nm -D --defined-only "$LIBRARY" | awk '{ print $3 }' | sort)" \
		"$(grep -oP '\br[a-z_]+(?=\(.*[,;]$)' "$SOURCE/include/fabsock/rsocket.h" | sort)"
}
