#!/usr/bin/env bats
# Go programs under --rewrite: static, dynamic without cgo, and with cgo. GO names another compiler.

load rewrite

KINDS=(static dynamic cgo)

setup_file() {
	GO=${GO:-go}
	need "$GO"
	export GOCACHE=$BUILD/go-cache GOFLAGS=-trimpath GOTOOLCHAIN=local PROGRAMS=$BATS_FILE_TMPDIR
	cd "$PROGRAMS" || return
	CGO_ENABLED=0 "$GO" build -o static -ldflags='-s -w' "$BATS_TEST_DIRNAME/gopher.go"
	CGO_ENABLED=0 "$GO" build -o dynamic -buildmode=pie "$BATS_TEST_DIRNAME/gopher.go"
	CGO_ENABLED=1 CC=${CC:-cc} "$GO" build -o cgo -ldflags='-s -w -linkmode=external' "$BATS_TEST_DIRNAME/gopher.go"
}

# each_is_fast SCENARIO
each_is_fast() {
	for kind in "${KINDS[@]}"; do
		echo "$kind"
		is_fast rewritten "$PROGRAMS/$kind" "$1"
	done
}

# changed KIND OLD NEW: a copy, named `program`, with these bytes replaced.
changed() {
	perl -0777 -pe "s/$2/$3/g or die" "$PROGRAMS/$1" >program
	chmod +x program
}

@test "garbage collection, stack dumps and profiling signals under load" {
	each_is_fast collect
}

@test "threads that come and go leave nothing behind" {
	each_is_fast threads
}

@test "children with extra files leave the parent's streams fast" {
	each_is_fast children
}

@test "a socket that is passed to a child keeps its bytes" {
	each_is_fast pass
}

@test "deadlines and Close end a read" {
	each_is_fast deadlines
}

@test "Setgid and Setuid reach every thread" {
	((EUID == 0)) || skip "it needs root"
	each_is_fast setuid
}

@test "a peer that is stopped and then killed" {
	each_is_fast peer
}

@test "2,000 streams" {
	ulimit -n 8192 || skip "too few descriptors"
	is_fast rewritten --upgrade-after 1 --upgrade-wait 5000 "$PROGRAMS/static" many
}

@test "a low limit on descriptors" {
	ulimit -n 64
	for kind in "${KINDS[@]}"; do
		rewritten "$PROGRAMS/$kind" echo
	done
}

@test "a nil pointer still gives a panic that can be recovered" {
	for kind in "${KINDS[@]}"; do
		assert_contains "$(rewritten "$PROGRAMS/$kind" fault)" "nil pointer dereference"
	done
}

@test "a static program sees its own name, arguments, environment, file and descriptors" {
	ln -s "$PROGRAMS/static" link
	launched=$(rewritten env -u _ ./link describe 'a b' '')
	assert_equal "$launched" "$(rewritten env -u _ -u LD_PRELOAD /lib64/ld-linux-x86-64.so.2 /usr/bin/env \
		LD_PRELOAD="$PRELOAD" ./link describe 'a b' '')"
	assert_contains "$launched" "$PROGRAMS/static $(stat -L -c '%s %s' link)"
}

@test "a static program is reached through a shell, env, posix_spawn and its own exec" {
	is_fast rewritten sh -c "$PROGRAMS/static echo; :"
	is_fast rewritten env PATH="$PROGRAMS" static echo
	is_fast rewritten /usr/bin/python3 -c "import os; os.posix_spawn('$PROGRAMS/static', ['a', 'echo'], os.environ); os.wait()"
	is_fast rewritten "$PROGRAMS/static" again
}

@test "the exit status and signals pass unchanged" {
	run -42 rewritten "$PROGRAMS/static" exit 42
	start waiter "$FABSOCK" run --rewrite "$PROGRAMS/static" await
	wait_until grep -q waiting waiter.log
	kill -USR1 "$STARTED"
	wait_until grep -q "user defined signal 1" waiter.log
	kill -TERM "$STARTED"
	wait "$STARTED" || status=$?
	assert_equal "$status" 143
}

@test "without the option the warning names it" {
	stays "needs --rewrite" "$PROGRAMS/static" echo
	stays "needs --rewrite" "$PROGRAMS/cgo" echo
}

@test "an unknown release of Go runs untouched" {
	for kind in static cgo; do
		changed "$kind" '(\xff Go buildinf:.{19}go1\.)\d\d' "\${1}99"
		stays "its Go is not one of" --rewrite ./program echo
	done
	changed static '(\xff Go buildinf:.{19}go1\.)\d\d' "\${1}99"
	run -126 rewritten --require ./program echo
}

@test "a Go program that hides what it is runs untouched" {
	changed dynamic '\xff Go buildinf:' 'nothing to see'
	stays "its Go is not one of" --rewrite ./program echo
}

@test "a site in an unknown package leaves the program untouched" {
	changed static 'runtime\.closefd\0' 'unknown.closefd\0'
	stays "cannot be rewritten safely" --rewrite ./program echo
}

@test "a policy against writable code leaves the program untouched" {
	for kind in static cgo; do
		run -0 without_writable_code "$FABSOCK" run --rewrite --report "$PROGRAMS/$kind" echo
		assert_contains "$output" "a policy forbids writable code"
	done
}

@test "file capabilities are left to the kernel" {
	need setcap
	cp "$PROGRAMS/static" program
	setcap cap_net_bind_service=p program || skip "they cannot be set here"
	stays "has file capabilities" --rewrite ./program echo
}

@test "a damaged static program is refused" {
	head -c 2000000 "$PROGRAMS/static" | head -c -500000 >program
	chmod +x program
	run -126 limited env _FABSOCK_LAUNCH=n./program "$BUILD/rewrite/fabsock-launcher"
	assert_contains "$output" "damaged or unusual ELF headers"
}

@test "status and doctor see a launched program" {
	mkfifo input
	start server sh -c "exec $FABSOCK run --rewrite $PROGRAMS/static serve <>input"
	wait_until grep -q : server.log
	run limited "$FABSOCK" doctor --pid "$STARTED"
	assert_contains "$output" libfabsock-preload.so
	[[ $output != *"needs --rewrite"* ]]
}
