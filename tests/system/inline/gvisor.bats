#!/usr/bin/env bats
# gVisor links its vDSO at the top of the address space, and its TCP_INFO counts no bytes.

load ../command/command

sandboxed() {
	limited runsc --root="$PWD/runsc" --platform=ptrace --network=none --ignore-cgroups "do" "$@"
}

need_gvisor() {
	need runsc
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer's runtime does not run there"
	sandboxed true || skip "runsc cannot run here"
}

@test "a preloaded program runs under gVisor, and its busy stream stays on the kernel" {
	need_gvisor
	run -0 sandboxed "$FABSOCK" run --report -- python3 -c '
import ctypes, socket
listener = socket.create_server(("127.0.0.1", 0))
ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
for number in range(1500):
    ends[number % 2].sendall(message := b"%8d" % number)
    assert ends[1 - number % 2].recv(8, socket.MSG_WAITALL) == message
assert ctypes.CDLL(None).close_range(100, 200, 0) == 0'
	assert_contains "$output" " 2 counters: "
}

@test "the r* calls carry every byte under gVisor" {
	need_gvisor
	local libraries=$BUILD/rstream/socket/.libs
	sed 's/100000/2000/' "$SOURCE/examples/echo.c" |
		"${CC:-cc}" -x c - -I "$SOURCE/include" -o echo -L "$libraries" -Wl,-rpath,"$libraries" -lfabsock
	run -0 sandboxed "$PWD/echo"
	assert_equal "$output" "2000 round trips over kernel"
}
