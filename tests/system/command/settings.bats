#!/usr/bin/env bats
# The settings file and unknown variables, as whole programs meet them. tests/unit/settings_test.c has the syntax.

load command

@test "an unknown variable gives one warning, and the program is accelerated" {
	serve
	FABSOCK_PORT=tcp://10.0.0.1:80 FABSOCK_SERVICE_HOST=10.0.0.1 run -0 fabsock run -- "${CLIENT[@]}" 'heat(sock)'
	assert_equal "${#lines[@]}" 1
	assert_contains "$output" "and 1 more are not settings, and are ignored; the settings are FABSOCK_TRANSPORT"
}

@test "a bad line stops fabsock run, and under a bare LD_PRELOAD gives kernel TCP, and one line if asked" {
	serve
	printf 'spin = 5\n[nginx]\nports = 80000\n' >bad.conf
	FABSOCK_CONFIG=bad.conf run -2 fabsock run -- touch ran
	assert_contains "$output" '/bad.conf:3: ports: "80000" is not valid'
	[[ ! -e ran ]]
	run -0 preloaded FABSOCK_CONFIG=bad.conf "${CLIENT[@]}" 'exchange(sock, 2000); assert kernel_bytes(sock) >= 4000000'
	assert_equal "$output" ""
	for asking in FABSOCK_LOG=1 FABSOCK_REQUIRE=1; do
		run -0 preloaded FABSOCK_CONFIG=bad.conf "$asking" true
		assert_equal "${#lines[@]}" 1
		assert_contains "$output" '/bad.conf:3: ports: "80000" is not valid'
	done
}

@test "each program under fabsock run gets its own section, from whatever folder it starts in" {
	serve
	printf '[env]\nlog_file = env.log\n[python3]\nlog_file = python.log\n' >my.conf
	FABSOCK_CONFIG=my.conf fabsock run -- env -C / "${CLIENT[@]}" 'heat(sock)'
	[[ -s python.log && -e env.log && ! -s env.log ]]
}

# fetch PORT: prints how many bytes the kernel has carried of 40 MB from nginx.
fetch() {
	local before
	before=$(interface_bytes)
	preloaded FABSOCK_UPGRADE_WAIT=2000 curl -sSf --noproxy '*' "http://127.0.0.1:$1/file?[1-40]" | cksum >sum
	assert_equal "$(<sum)" "$(head -c 40M /dev/zero | cksum)" && echo $(($(interface_bytes) - before))
}

@test "a binary upgrade of nginx, which clears the environment, keeps the ports of the default file" {
	need nginx curl
	need_isolation
	local other=$((PORT + 1)) carried old
	mkdir -p etc/fabsock
	cp /etc/{passwd,group,ld.so.cache} etc
	printf 'upgrade_wait = 2000\n[nginx]\nports = %s\n' "$PORT" >etc/fabsock/fabsock.conf
	head -c 1M /dev/zero >file
	cat >nginx.conf <<-END
		user $(id -un) $(id -gn); pid $PWD/nginx.pid; error_log stderr notice; events {}
		env LD_PRELOAD; env ASAN_OPTIONS;
		http { access_log off; root $PWD; $(nginx_paths) server { listen 127.0.0.1:$PORT; listen 127.0.0.1:$other; } }
	END
	limited unshare -m sh -c 'mount --bind etc /etc && exec "$@"' - \
		env -u FABSOCK_CONFIG LD_PRELOAD="$PRELOAD" "$(command -v nginx)" -e stderr -c "$PWD/nginx.conf" >nginx.log 2>&1 3>&-
	# Until then, nginx would lose the signal.
	wait_until grep -q 'start worker process [0-9]' nginx.log
	old=$(<nginx.pid)
	echo "$old nginx" >>started
	kill -USR2 "$old"
	wait_until test -s nginx.pid.oldbin -a -s nginx.pid
	echo "$(<nginx.pid) nginx" >>started
	kill -QUIT "$old"
	wait_until has_ended "$old"

	carried=$(fetch "$PORT")
	assert_below "$carried" $((20 << 20))
	carried=$(fetch "$other")
	assert_below $((40 << 20)) "$carried"
}

@test "a FIFO that nobody has open holds nothing up, as the log, the key or the settings" {
	serve
	mkfifo -m 600 fifo
	run -0 fabsock run --log-file fifo -- "${CLIENT[@]}" 'heat(sock)'
	assert_contains "$output" "on shm"
	run -0 fabsock run --key-file fifo -- "${CLIENT[@]}" 'heat(sock); os.chroot("/") if os.getuid() == 0 else 0'
	FABSOCK_KEY_FILE=fifo run -1 fabsock doctor
	FABSOCK_CONFIG=fifo run -2 fabsock run -- true
	run -0 preloaded FABSOCK_CONFIG=fifo true
	FABSOCK_CONFIG=/dev/zero run -2 fabsock run -- true
}
