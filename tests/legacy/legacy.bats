#!/usr/bin/env bats
# What old programs do, on kernel TCP and then under the preload.

load ../rig/rig

@test "the scenarios pass on kernel TCP" {
	DEADLINE=300 limited "$BUILD/tests/legacy/legacy"
}

@test "the scenarios pass on shm" {
	on shm legacy/legacy
}

@test "a read that is held up at a hand-back has no gap" {
	need_hooks
	FABSOCK_TEST_JITTER=2 on shm legacy/legacy reads_beside
}

@test "cancelling a thread leaves the fabric usable" {
	on sockets legacy/legacy cancel_
}

@test "libfabric's destructors do not run under a seccomp filter" {
	on ofi:tcp legacy/legacy seccomp_
}

@test "the scenarios pass on sockets" {
	only_when_long
	on sockets legacy/legacy
}

@test "the scenarios pass on rxd" {
	only_when_long
	on rxd legacy/legacy
}

@test "jemalloc may come before or after the preload" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer has its own malloc"
	jemalloc=$("${CC:-cc}" -print-file-name=libjemalloc.so.2)
	[[ -e $jemalloc ]] || skip "jemalloc is not installed"
	PRELOAD=$jemalloc:$PRELOAD on shm legacy/legacy constructors forks_while daemon handler_writes cancel_in
	PRELOAD=$PRELOAD:$jemalloc on shm legacy/legacy constructors forks_while daemon handler_writes cancel_in
}

@test "no fabric leaves a stream's bytes to core dumps or children" {
	for transport in sockets rxd ofi:tcp; do
		on "$transport" legacy/legacy wiped_bytes
	done
}
