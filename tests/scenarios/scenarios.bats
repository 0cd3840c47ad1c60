#!/usr/bin/env bats
# What old programs do, on kernel TCP and then under the preload.

load ../lib/runs

@test "the scenarios pass on kernel TCP" {
	DEADLINE=300 limited "$BUILD/tests/scenarios/scenarios"
}

@test "the scenarios pass on shm" {
	test_on shm scenarios/scenarios
}

@test "a read that is held up at a hand-back has no gap" {
	need_hooks
	FABSOCK_TEST_JITTER=2 test_on shm scenarios/scenarios reads_beside
}

@test "cancelling a thread leaves the fabric usable" {
	test_on sockets scenarios/scenarios cancel_
}

@test "libfabric's destructors do not run under a seccomp filter" {
	test_on ofi:tcp scenarios/scenarios seccomp_
}

@test "the scenarios pass on sockets" {
	only_when_long
	test_on sockets scenarios/scenarios
}

@test "the scenarios pass on rxd" {
	only_when_long
	test_on rxd scenarios/scenarios
}

@test "jemalloc may come before or after the preload" {
	[[ -z $SANITIZER_RUNTIME ]] || skip "a sanitizer has its own malloc"
	jemalloc=$("${CC:-cc}" -print-file-name=libjemalloc.so.2)
	[[ -e $jemalloc ]] || skip "jemalloc is not installed"
	PRELOAD=$jemalloc:$PRELOAD test_on shm scenarios/scenarios constructors forks_while daemon handler_writes cancel_in
	PRELOAD=$PRELOAD:$jemalloc test_on shm scenarios/scenarios constructors forks_while daemon handler_writes cancel_in
}

@test "no fabric leaves a stream's bytes to core dumps or children" {
	for transport in sockets rxd ofi:tcp; do
		test_on "$transport" scenarios/scenarios wiped_bytes
	done
}
