#!/usr/bin/env bats
# A process with system calls that pass libc by is right, on the kernel. Other processes stay fast.

load ../command/command

# library NAME FLAG...: builds calls.c as NAME.so.
library() {
	"${CC:-cc}" -O2 -shared -fPIC -D_GNU_SOURCE -I "$SOURCE" "$BATS_TEST_DIRNAME/calls.c" -o "$1.so" "${@:2}"
}

# client CODE [NAME=VALUE...]
client() {
	[[ ${SERVER:-} ]] || serve
	preloaded PYTHONPATH="$BATS_TEST_DIRNAME" "${@:2}" "${CLIENT[@]}" "from plugins import *; $1"
}

@test "a wait without libc on a set of libc's sees only the program's events" {
	library calls -DNUMBER=SYS_epoll_pwait
	client 'wait_inline(sock, hot=False)'
	client 'wait_inline(sock, hot=True)'
}

@test "a write without libc keeps its place, however its library was built" {
	for flags in -O2 -O0 -Os -nostartfiles -Wl,-z,noseparate-code -Wl,-z,noseparate-code,-fini=call; do
		library calls -DNUMBER=SYS_write "$flags"
		client 'write_between(sock, lambda: load()(sock.fileno(), b"B", 1)); os._exit(0)'
	done
}

@test "a constructor's write keeps its place, also in a dependency and on a fabric" {
	library calls -DNUMBER=SYS_getpid -DGREET
	library outer -DNUMBER=SYS_getpid -Wl,--no-as-needed "$PWD/calls.so"
	client 'write_between(sock, load)'
	client 'write_between(sock, lambda: load("./outer.so"))' FABSOCK_TRANSPORT=shm
	stop_all
	serve FABSOCK_TRANSPORT=sockets
	client 'write_between(sock, load)' FABSOCK_TRANSPORT=sockets
}

@test "after a close without libc, a file that takes the number gets its bytes" {
	library calls -DNUMBER=SYS_close
	client 'close_and_reuse(sock)'
}

@test "a private syscall() keeps the process on the kernel" {
	library calls
	client 'load(); stays_on_kernel(sock)'
}

@test "calls that only ask, and loading harmless libraries, leave a stream on its link" {
	library before -DNUMBER=SYS_getsockopt
	library after -DNUMBER=SYS_futex
	library bare -DNUMBER=SYS_getpid -nostartfiles
	client 'load("./before.so"); heat(sock); load("./after.so"); load("./bare.so"); import ssl; assert is_fast(sock)'
}

@test "a library that takes the place of an unloaded one is scanned" {
	library calls -DNUMBER=SYS_write
	library first -DNUMBER=SYS_getpid
	client 'import _ctypes; heat(sock); _ctypes.dlclose(ctypes.CDLL("./first.so")._handle); load(); stays_on_kernel(sock)'
}

@test "dlopen finds a library by its caller's search path" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer's dlopen hides the caller"
	mkdir private
	library private/calls -DNUMBER=SYS_getpid -DGREET
	# shellcheck disable=SC2016 # for the loader
	"${CC:-cc}" -shared -fPIC "$BATS_TEST_DIRNAME/host.c" -o host.so -Wl,-rpath,'$ORIGIN/private' -ldl
	client 'write_between(sock, lambda: ctypes.CDLL("./host.so").load(b"calls.so"))'
}

@test "code that cannot be read keeps the process on the kernel" {
	library calls -DNUMBER=SYS_getpid -nostartfiles -Wl,-z,separate-code
	client 'protect_code("./calls.so", 0); stays_on_kernel(sock)'
	# Only some processors can run code without letting it be read, so either path is right.
	client 'protect_code("./calls.so", 4); exchange(sock, 2000)'
}

@test "the code is scanned only for a busy stream, and once for a family of processes" {
	echo '.text; .fill 4 << 20; .section .note.GNU-stack, ""' | "${CC:-cc}" -shared -x assembler - -o large.so
	local large=LD_PRELOAD=$PRELOAD:$PWD/large.so
	client 'exchange(sock, 3); assert code_in_memory("large.so") < 4096' "$large"
	client 'heat(sock); assert not scans_in_child(address, "large.so")' "$large"
	client 'assert [scans_in_child(address, "large.so") for _ in "12"] == [True, False]' "$large"
}

@test "a child of a process that is not scanned yet stays on the kernel too" {
	library calls -DNUMBER=SYS_write
	client 'import provoke
for _ in "12": provoke.in_child(lambda: stays_on_kernel(socket.create_connection(address)))' \
		LD_PRELOAD="$PRELOAD:$PWD/calls.so" PYTHONPATH="$BATS_TEST_DIRNAME:$SOURCE/tests/system/command"
}

@test "status gives the reason, and doctor names the library" {
	library calls -DNUMBER=SYS_write
	serve
	hold 'heat(sock); ctypes.CDLL("./calls.so"); chatter(sock)'
	wait_until says "$STARTED" inline
	run fabsock doctor --pid "$STARTED"
	assert_contains "$output" "./calls.so has system call instructions"
}
