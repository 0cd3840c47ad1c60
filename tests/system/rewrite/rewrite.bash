# Shared by the suites of --rewrite.

load ../../lib/helpers

setup() {
	[[ -e $BUILD/rewrite/fabsock-launcher ]] || skip "this build cannot rewrite"
	cd "$BATS_TEST_TMPDIR" || return
	isolate
}

rewritten() {
	limited "$FABSOCK" run --rewrite "$@"
}

# is_fast COMMAND...: it prints how many bytes it has moved, and the kernel has carried few of them.
is_fast() {
	local before moved
	before=$(interface_bytes)
	moved=$("$@")
	assert_off_kernel "${moved##*$'\n'}" "$before"
}

# stays REASON ARGUMENT...: `fabsock run` with those succeeds, on the kernel.
stays() {
	run -0 limited "$FABSOCK" run --report "${@:2}"
	# shellcheck disable=SC2154 # set by run
	assert_contains "$output" "$1"
	[[ $output != *shm* ]] || fail "$output"
}

# without_writable_code COMMAND...: as under systemd's MemoryDenyWriteExecute.
without_writable_code() {
	limited /usr/bin/python3 -c '
import errno, mmap, os, seccomp, sys
rules = seccomp.SyscallFilter(seccomp.ALLOW)
rules.add_rule(seccomp.ERRNO(errno.EPERM), "mprotect", seccomp.Arg(2, seccomp.MASKED_EQ, mmap.PROT_EXEC, mmap.PROT_EXEC))
rules.load()
os.execv(sys.argv[1], sys.argv[1:])' "$@"
}
