#!/usr/bin/env bats
# Programs that mix libc's calls with their own are fast under --rewrite, or stay on the kernel and say why.

load rewrite

build() {
	"${CC:-cc}" -D_GNU_SOURCE -I "$SOURCE" "$BATS_TEST_DIRNAME/mixed.c" -o mixed "$@"
}

@test "sites are rewritten and keep registers, flags, errno and the red zone, however the program was built" {
	for flags in -O2 -Os "-O2 -no-pie" "-O2 -Wl,-z,noseparate-code" -O0; do
		# shellcheck disable=SC2086 # several flags
		build $flags
		before=$(cksum mixed)
		is_fast rewritten ./mixed
		assert_equal "$(cksum mixed)" "$before"
	done
}

@test "without the option nothing is loaded, and the reason names it" {
	build -O2
	stays --rewrite ./mixed
	run -1 preloaded grep libfabsock_rewrite /proc/self/maps
	preloaded FABSOCK_REWRITE=1 grep libfabsock_rewrite /proc/self/maps
}

@test "one site without room leaves the program on the kernel" {
	build -O2 -DCRAMPED
	stays "cannot be rewritten safely" --rewrite ./mixed
}

@test "a policy against writable code leaves the program on the kernel" {
	build -O2
	run -0 without_writable_code "$FABSOCK" run --rewrite --report ./mixed
	assert_contains "$output" "a policy forbids writable code"
}

@test "without the module the reason says so" {
	build -O2
	cp "$PRELOAD_LIBRARY" "$FABSOCK" .
	FABSOCK=./fabsock stays "libfabsock_rewrite.so" --rewrite ./mixed
}

@test "a library that is loaded later is rewritten before it runs, or not at all" {
	build -O2 -shared -fPIC
	is_fast rewritten /usr/bin/python3 -c 'import ctypes; ctypes.CDLL("./mixed").main()'
	build -O2 -shared -fPIC -nostartfiles
	stays "cannot be rewritten safely" --rewrite /usr/bin/python3 -c 'import ctypes; ctypes.CDLL("./mixed").main()'
}

@test "a library that is loaded and unloaded again and again leaves no stubs behind" {
	build -O2 -shared -fPIC
	is_fast rewritten /usr/bin/python3 -c '
import _ctypes, ctypes
def count_mappings(loads):
    for _ in range(loads):
        _ctypes.dlclose(ctypes.CDLL("./mixed")._handle)
    return len(open("/proc/self/maps").readlines())
assert count_mappings(10) + 10 > count_mappings(1500)
ctypes.CDLL("./mixed").main()'
}

@test "Bun serves and fetches on shared memory" {
	need bun
	port=$(free_port)
	start server "$FABSOCK" run --rewrite bun "$BATS_TEST_DIRNAME/bun_http.js" "$port"
	wait_for_port "$port"
	is_fast rewritten bun "$BATS_TEST_DIRNAME/bun_http.js" "$port" 2000
}
