#!/usr/bin/env bats
# shellcheck disable=SC2016,SC2154 # inner shells expand their own variables; `run` sets $stderr

load command

@test "every part has --help and --version" {
	for part in '' run status doctor bench keygen; do
		run -0 fabsock $part --help
		assert_contains "${lines[0]}" "Usage: fabsock $part"
		run -0 fabsock $part --version
		[[ $output =~ ^fabsock\ [0-9.]+(\ \([0-9a-f]{7,}(-dirty)?\))?$ ]]
	done
}

@test "the commit in --version follows the source's own repository, and is rewritten only when it changes" {
	need git
	local git=(git -C source -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false)
	commit_of() {
		sh "$SOURCE/tools/write-commit" "$1" commit.c && cut -d '"' -f 2 commit.c
	}
	mkdir -p source/tarball
	echo 1 >source/file
	assert_equal "$(commit_of source)" ""
	"${git[@]}" init -q
	"${git[@]}" add file
	"${git[@]}" commit -qm first
	assert_equal "$(commit_of source)" "$("${git[@]}" rev-parse --short HEAD)"
	touch -d @1 commit.c
	commit_of source
	assert_equal "$(stat -c %Y commit.c)" 1
	echo 22 >source/file
	assert_equal "$(commit_of source)" "$("${git[@]}" rev-parse --short HEAD)-dirty"
	assert_equal "$(commit_of source/tarball)" ""
}

@test "wrong usage names the mistake" {
	run -2 fabsock
	run -2 fabsock stat
	assert_contains "$output" "stat is not a command; the commands are run, status"
	run -2 fabsock run --repot true
	assert_contains "$output" "--repot is not an option"
	run -2 fabsock run --transport
	assert_contains "$output" "--transport needs a value"
	run -2 fabsock run --report
	assert_contains "$output" "name a command"
	run -127 fabsock run -- no-such-program
	run -126 fabsock run --report -- "$PEER"
}

@test "a misspelt setting is refused, with the valid values" {
	run -2 fabsock run --transport smh -- touch ran
	assert_contains "$output" 'FABSOCK_TRANSPORT: "smh" is not valid; use a list of up to 8 of shm, hardware, sockets, rxd'
	FABSOCK_UPGRADE_AFTR=1 run -0 fabsock run -- true
	assert_contains "$output" "FABSOCK_UPGRADE_AFTR is not a setting, and is ignored; the settings are"
	assert_contains "$output" "FABSOCK_UPGRADE_AFTER"
	run -2 fabsock run --log-file missing/log -- touch ran
	[[ ! -e ran ]]
}

@test "under a bare LD_PRELOAD a misspelt setting gives one line, and kernel TCP" {
	serve
	run -0 preloaded FABSOCK_TRANSPORT=smh "${CLIENT[@]}" 'exchange(sock, 2000); assert kernel_bytes(sock) >= 4000000'
	assert_equal "${#lines[@]}" 1
	assert_contains "$output" 'FABSOCK_TRANSPORT: "smh"'
}

@test "options become settings, and an existing LD_PRELOAD stays" {
	run -0 limited env LD_PRELOAD="$SANITIZER_RUNTIME libm.so.6" "$FABSOCK" run -t 'SHM, rxd,' --upgrade-after=7 --require \
		--key-file key "$FABSOCK" run printenv FABSOCK_TRANSPORT FABSOCK_UPGRADE_AFTER FABSOCK_REQUIRE FABSOCK_KEY_FILE LD_PRELOAD
	assert_equal "${lines[*]}" "SHM, rxd, 7 1 $(pwd -P)/key $SANITIZER_RUNTIME libm.so.6:$(realpath "$PRELOAD_LIBRARY")"
}

@test "the exit status, input and signal dispositions are the command's own" {
	local probe=(grep -E '^Sig(Blk|Ign)' /proc/self/status) odd=(env --ignore-signal=CHLD --block-signal=USR1)
	for report in '' --report; do
		run -42 fabsock run $report -- sh -c 'read -r status; exit $status' <<<42
		run -0 --separate-stderr limited "${odd[@]}" "$FABSOCK" run $report -- "${probe[@]}"
		assert_equal "$output" "$(limited "${odd[@]}" "${probe[@]}")"
		run -0 --separate-stderr python3 -c 'import subprocess, sys; print(subprocess.call(sys.argv[1:]))' \
			"$FABSOCK" run $report -- sh -c 'kill -USR2 $$'
		assert_equal "$output" "-$(kill -l USR2)"
	done
}

@test "with --report, signals reach the command, and SIGKILL ends it" {
	start command "$FABSOCK" run --report -- sh -c 'trap "echo got HUP" HUP; echo $$ >pid; while :; do sleep 0.1; done'
	wait_until test -s pid
	kill -HUP "$STARTED"
	wait_until grep -q "got HUP" command.log
	kill -KILL "$STARTED"
	wait_until has_ended "$(<pid)"
}

# Prints the streams and bytes of a path in the report.
reported() {
	awk -v path="$1" '$1 == path { print $2, $4 }' <<<"$output"
}

@test "the report adds up the streams and bytes of every process, a killed one too" {
	serve
	run -0 fabsock run --report -- sh -c '"$@" "heat(sock); exchange(sock, 1000)"
		"$@" "heat(sock); exchange(sock, 1000); os.kill(os.getpid(), 9)"; "$@" "exchange(sock, 3)"' sh "${CLIENT[@]}"
	read -r streams bytes < <(reported shm)
	assert_equal "$streams" 2
	assert_below 2000000 "$bytes"
	read -r streams bytes < <(reported kernel)
	assert_equal "$streams" 1
	assert_contains "$output" "1 not-busy: it has not been busy"
}

@test "the report counts every byte of a stream that stays on the kernel" {
	serve LD_PRELOAD=
	run -0 fabsock run --report -- "${CLIENT[@]}" 'exchange(sock, 1000)'
	assert_equal "$(reported kernel)" "1 2000000"
}

@test "the report counts a program that was started as another user, and one in a chroot" {
	as_nobody
	serve
	run -0 limited "$PUBLIC/bin/fabsock" run --report -- "${NOBODY[@]}" python3 "$PUBLIC/peer.py" client "$PORT" 'heat(sock)'
	assert_equal "$(reported shm | cut -d ' ' -f 1)" 1
	run -0 fabsock run --report -- "${CLIENT[@]}" 'os.chroot("."); exchange(sock, 3)'
	assert_equal "$(reported kernel)" "1 6000"
}

@test "the report leaves the command no descriptor" {
	assert_equal "$(fabsock run --report -- ls /proc/self/fd)" "$(limited ls /proc/self/fd)"
}

@test "--require lets a fast stream be, and fails one that cannot be fast" {
	serve
	run -0 fabsock run --require -- "${CLIENT[@]}" 'heat(sock)'
	assert_equal "$output" ""
	stop "$SERVER"
	serve LD_PRELOAD=
	run -1 fabsock run --require -- "${CLIENT[@]}" 'heat(sock)'
	assert_contains "$output" "fabsock: 127.0.0.1:"
	assert_contains "$output" "the peer did not answer"
}

@test "a setuid or Go program gets a warning, and --require refuses it" {
	need objcopy
	objcopy --add-section .go.buildinfo="$PEER" /bin/true go-program
	run -0 fabsock run -- ./go-program
	assert_contains "$output" "warning: ./go-program is a Go program"
	run -126 fabsock run --require -- ./go-program
	((EUID == 0)) || return 0
	install -o nobody -m 4755 /bin/true setuid-program
	PATH=$PWD:$PATH run -0 fabsock run -- setuid-program
	assert_contains "$output" "warning: setuid-program is setuid"
}

@test "the trace names the stream and its transport" {
	serve
	run -0 fabsock run --log -- "${CLIENT[@]}" 'heat(sock)'
	[[ $output == *"-> 127.0.0.1:$PORT: "*shm* ]]
	run -0 fabsock run --log-file trace -- "${CLIENT[@]}" 'os.chdir("/"); heat(sock)'
	assert_equal "$output" ""
	grep -- "-> 127.0.0.1:$PORT: .*shm" trace
}

@test "it runs from a folder with a space in its name" {
	install -D "$FABSOCK" "My Tools/bin/fabsock"
	install -D "$PRELOAD_LIBRARY" "My Tools/lib/libfabsock-preload.so"
	run -0 limited "My Tools/bin/fabsock" run -- cat /proc/self/maps
	assert_contains "$output" "My Tools/lib/libfabsock-preload.so"
}

completions() {
	# shellcheck source=tools/completion/fabsock
	source "$SOURCE/tools/completion/fabsock"
	COMP_WORDS=(fabsock "$@") COMP_CWORD=$#
	_fabsock
	echo "${COMPREPLY[*]}"
}

@test "bash completes parts, options, transports and commands" {
	assert_equal "$(completions st)" status
	assert_equal "$(completions run --transport shm,r)" shm,rxd
	assert_equal "$(completions run --spin 5 --report -- printen | cut -d ' ' -f 1)" printenv
	for part in run status bench; do
		for option in $(fabsock "$part" --help | grep -oE '^ +(-., )?--[a-z-]+' | grep -oE -e '--.*'); do
			assert_contains " $(completions "$part" --) " " $option "
		done
	done
}
