#!/usr/bin/env bats
# What is built here loads on glibc 2.28, and the folder of `make bundle` works wherever it is put.

load ../lib/helpers

setup_file() {
	[[ -z ${SANITIZERS:-} ]] || return 0
	export BUNDLE=$BATS_FILE_TMPDIR/moved
	MAKEFLAGS='' make -s -C "$BUILD" bundle BUNDLE="$BATS_FILE_TMPDIR/made" >/dev/null
	mv "$BATS_FILE_TMPDIR/made" "$BUNDLE"
}

setup() {
	[[ ${BUNDLE:-} ]] || skip "a sanitizer ties the build to this machine"
}

# too_new FILE...: each symbol, and each version without one, that glibc 2.28 lacks.
too_new() {
	local file
	for file; do
		objdump -T -p "$file" | grep -oP 'GLIBC_(?!2\.(1?\d|2[0-8])\b)\S+.*' | tr -s ') ' ' ' | sed "s|^|${file##*/}: |"
	done
}

# Other builds may lie in subfolders.
shipped_objects() {
	find "$BUILD" -mindepth 1 -type d -exec test -e {}/config.status \; -prune -o -path '*/.libs/libfabsock*.so' -print
	echo "$FABSOCK"
}

@test "nothing that is shipped needs more than glibc 2.28" {
	mapfile -t objects < <(shipped_objects)
	assert_contains "${objects[*]}" "$PRELOAD_LIBRARY"
	found=$(too_new "${objects[@]}" "$BUNDLE"/*.so)
	[[ ! $found ]] || fail "do without these, or define them in compat/:"$'\n'"$found"
}

@test "the check names a function that is too new" {
	echo 'int gettid(void); int id(void) { return gettid(); }' >"$BATS_TEST_TMPDIR/new.c"
	cc -shared -fPIC -Wl,-z,defs -o "$BATS_TEST_TMPDIR/new.so" "$BATS_TEST_TMPDIR/new.c" || skip "this glibc is old itself"
	assert_contains "$(too_new "$BATS_TEST_TMPDIR/new.so")" "new.so: GLIBC_2.30 gettid"
}

@test "the preload brings in the libraries that an old glibc keeps apart, and no other" {
	assert_equal "$(objdump -p "$PRELOAD_LIBRARY" | awk '$1 == "NEEDED" && $2 !~ /^(ld-linux|librt)/ { print $2 }' | sort | xargs)" \
		"libc.so.6 libdl.so.2 libpthread.so.0"
}

@test "a small program is still spared the edit of libc's symbols" {
	need strace
	edits() { limited strace -e trace=madvise -E LD_PRELOAD="$PRELOAD" "$@" 2>&1 | grep -c POPULATE_WRITE || true; }
	assert_equal "$(edits true)" 0
	assert_below 0 "$(edits bash -c :)"
}

@test "run and doctor find the library beside them, also through a link" {
	ln -s "$BUNDLE/fabsock" "$BATS_TEST_TMPDIR/link"
	for command in "$BUNDLE/fabsock" "$BATS_TEST_TMPDIR/link"; do
		assert_equal "$(limited "$command" run -- printenv LD_PRELOAD)" "$BUNDLE/libfabsock-preload.so"
		run -0 limited env FABSOCK_TRANSPORT=shm "$command" doctor
		grep -E "^ok +library +$BUNDLE/libfabsock-preload.so" <<<"$output"
	done
}

@test "the bundle carries Redis on each transport, with its own modules and libsodium" {
	need redis-server redis-benchmark
	isolate
	for transport in shm sockets rxd; do
		port=$(free_port)
		under=("$BUNDLE/fabsock" run --transport "$transport" --require --upgrade-wait 10000 --)
		start "$transport" "${under[@]}" redis-server --bind 127.0.0.1 --port "$port" --save ''
		wait_for_port "$port"
		before=$(interface_bytes)
		limited "${under[@]}" redis-benchmark -p "$port" -q -c 2 -n 5000 incr counter
		assert_equal "$(limited redis-cli -p "$port" get counter)" 5000
		if [[ $transport == shm ]]; then
			assert_off_kernel $((5000 * 35)) "$before"
		else
			grep -q "$BUNDLE/libfabric/libfabsock_$transport.so" "/proc/$STARTED/maps"
			assert_equal "$(grep -o '/.*sodium.*' "/proc/$STARTED/maps" | sort -u)" "$BUNDLE/libfabsock_sodium.so"
		fi
	done
}
