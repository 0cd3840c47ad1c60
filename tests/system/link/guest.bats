#!/usr/bin/env bats
# libfabric in someone else's process: it keeps out of the environment, and leaves nothing for checkers to blame.

load ../../lib/helpers

TRANSPORTS=(shm sockets rxd ofi:tcp)

setup() {
	[[ -z ${SANITIZERS:-} ]] || skip "the library has a sanitizer of its own"
	PROGRAM=$BATS_TEST_TMPDIR/clean_program
}

build() {
	"${CC:-cc}" -O1 -g -D_GNU_SOURCE -I"$SOURCE" -rdynamic -pthread "$@" "$SOURCE/tests/system/link/clean_program.c" -o "$PROGRAM"
}

# is_silent TRANSPORT COMMAND...: no process of it prints anything, even after the first has ended.
is_silent() {
	run preloaded FABSOCK_TRANSPORT="$1" "${@:2}"
	# LeakSanitizer says this in the fork child of any process that has a second thread.
	assert_equal "$*: $status $(sed '/Running thread [0-9]* was not suspended/d' <<<"$output")" "$*: 0 "
}

leaks_nothing() {
	local transport
	build -fsanitize=leak || skip "the compiler has no LeakSanitizer"
	for transport in "${TRANSPORTS[@]}"; do
		is_silent "$transport" "$PROGRAM" "$1"
	done
}

@test "libfabric does not call a getenv that the program defines" {
	build
	is_silent ofi:tcp "$PROGRAM" close
	is_silent rxd "$PROGRAM" close
}

@test "libfabric gets the variables that the program was started with" {
	build
	run preloaded FABSOCK_TRANSPORT=ofi:tcp FI_LOG_LEVEL=info "$PROGRAM" close
	assert_equal "$status" 0
	assert_contains "$output" "libfabric:"
}

@test "LeakSanitizer finds nothing after a close" {
	leaks_nothing close
}

@test "LeakSanitizer finds nothing when a stream is open at exit" {
	leaks_nothing leave-open
}

@test "LeakSanitizer finds nothing when the peer does not answer at exit" {
	leaks_nothing stop-peer
}

@test "LeakSanitizer finds nothing in a fork child" {
	leaks_nothing fork
}

@test "valgrind finds nothing" {
	local transport
	need valgrind
	build
	for transport in shm sockets rxd; do
		is_silent "$transport" valgrind -q "$PROGRAM" close
	done
}

@test "the verbs shim asks for the current version of each function that it wraps or calls" {
	local name version libraries found=0 shim=$SOURCE/rstream/link/fabric/verbs_shim.c
	need nm
	libraries=$(pkg-config --variable=libdir libibverbs) || skip "libibverbs is not installed"
	while read -r name version; do
		assert_contains "$(nm -D "$libraries"/lib{ibverbs,rdmacm}.so.1)" " $name@@$version"
		found=$((found + 1))
	done < <(sed -n 's/.*NEXT(\([a-z_]*\), "\(.*\)").*/\1 \2/p' "$shim")
	assert_equal "$found" "$(grep -c $'^\t.*NEXT(' "$shim")"
	while read -r name; do
		grep -q "NEXT($name, " "$shim"
	done < <(sed -n 's/^EXPORT .*[ *]\([a-z_]*\)(.*/\1/p' "$shim")
}

@test "the bundled providers import nothing of libfabric's, and nothing of libc's allocator" {
	local module
	for module in sockets_prov/.libs/libfabsock_sockets.so rxd/.libs/libfabsock_rxd.so; do
		run -0 nm -D -u "$BUILD/$module"
		assert_equal "$(grep -E ' (fi_|\w*alloc|\w*memalign|free\b|strn?dup|v?asprintf|get(env|ifaddrs)|__tls_)' <<<"$output")" ""
	done
}

@test "the bundled providers work where libfabric is broken" {
	build
	touch "$BATS_TEST_TMPDIR/libfabric.so.1"
	is_silent sockets LD_LIBRARY_PATH="$BATS_TEST_TMPDIR" "$PROGRAM" close
	is_silent rxd LD_LIBRARY_PATH="$BATS_TEST_TMPDIR" "$PROGRAM" close
}

@test "rxd runs over a carrier of libfabric's" {
	build
	is_silent rxd FI_FABSOCK_RXD_CARRIER=udp "$PROGRAM" close
}

@test "no thread of ours enters a one-thread allocator" {
	local transport
	build "$SOURCE/tests/system/link/one_thread_malloc.c"
	for transport in shm sockets rxd ofi:tcp,sockets; do
		is_silent "$transport" "$PROGRAM" close
	done
}

@test "a constructor with a busy stream can exit, change its user, fork and run a command" {
	local action
	build -shared -fPIC -Wl,-Bsymbolic "$SOURCE/tests/system/link/busy_constructor.c"
	for action in exit setuid fork system; do
		is_silent ofi:tcp,rxd ACTION="$action" python3 -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1])' "$PROGRAM"
	done
}

# confined RESTRICTION TRANSPORT: the filter is there before the library is.
confined() {
	run -0 limited python3 "$SOURCE/tests/system/command/confine.py" "$1" \
		env LD_PRELOAD="$PRELOAD" FABSOCK_TRANSPORT="$2" "$PROGRAM" close
}

@test "a seccomp filter that kills for libfabric's constructors leaves the next transport" {
	build
	confined kill:mempolicy,kill:affinity ofi:tcp,sockets
}

@test "libfabric is loaded under a seccomp filter that spares it" {
	build
	confined kill:acct ofi:tcp
}
