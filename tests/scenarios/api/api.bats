#!/usr/bin/env bats
# libfabsock.so under rdma-core's own rsocket programs, and beside the preload.

load ../../system/programs/programs

LIBRARY=$BUILD/rstream/socket/.libs/libfabsock.so
API=${SANITIZER_RUNTIME:+$SANITIZER_RUNTIME:}$LIBRARY

# assert_rstream MODE: rstream reports a failed verification only in its output.
assert_rstream() {
	need rstream
	local options=(-p "$PORT" -T "$1" -T v -S 65536 -C 16 -I 8)
	# The run is short, because ends that only spin crawl on a loaded machine.
	export FABSOCK_UPGRADE_WAIT=10000
	serve server LD_PRELOAD="$API" rstream -b 127.0.0.1 "${options[@]}"
	run -0 limited env LD_PRELOAD="$API" rstream -s 127.0.0.1 "${options[@]}"
	wait_until has_ended "$STARTED"
	wait "$STARTED"
	[[ ${#lines[@]} == 2 && ${lines[1]} =~ ^custom\ +64k\ +16\ +8\ +16m ]] || fail "$output"
	assert_off_kernel $((16 << 20))
}

@test "rstream verifies its data with blocking calls" { assert_rstream b; }
@test "rstream verifies its data with non-blocking calls" { assert_rstream n; }
@test "rstream verifies its data with rpoll" { assert_rstream a; }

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
