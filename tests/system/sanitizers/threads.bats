#!/usr/bin/env bats
# The tests in which a program's threads share streams, for make check-threads.

load ../../lib/runs

# A forked child of a threaded process starts a service thread of its own.
export TSAN_OPTIONS=die_after_fork=0:halt_on_error=1:report_thread_leaks=0:disable_coredump=0
TSAN_OPTIONS+=:suppressions=$SOURCE/tests/system/sanitizers/tsan.supp
# The runtime must be nearest to libc, or it would start threads and install handlers through our instrumented hooks.
PRELOAD=$PRELOAD_LIBRARY${SANITIZER_RUNTIME:+:$SANITIZER_RUNTIME}

@test "the threaded scenarios" {
	test_on shm scenarios/scenarios threads.c another_thread parents_thread
}

# The runtime cannot follow a case that forks a new peer beside a running service thread, so none of those is here.
@test "the threaded conformance cases" {
	DEADLINE=600 limited "$SOURCE/tests/scenarios/conformance/run" --preload "$PRELOAD" --require-fast --timeout 120 \
		at_once from_threads another_thread single_thread other_threads thread_stack
}

@test "random scripts beside the service thread" {
	test_on shm random/differential/differential --count 300 --mortal 0 --fast 10
}

@test "threaded scripts" {
	TSAN_OPTIONS+=:suppressions=$SOURCE/tests/random/threaded/tsan.supp
	test_on shm random/threaded/threaded --count 500 --mortal 0
}

@test "faults" {
	test_on shm random/faults/faults --count 50 --fast 30
}

@test "threaded scripts on a plain trunk" {
	TSAN_OPTIONS+=:suppressions=$SOURCE/tests/random/threaded/tsan.supp
	FABSOCK_ENCRYPT=off test_on ofi:tcp random/threaded/threaded --seed 9000000 --count "$(amount 10 300)" --streams 8 --mortal 0
}
