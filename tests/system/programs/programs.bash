# Shared by the suites that run real programs. Each test has a network namespace and a folder of its own.

load ../../lib/helpers

HERE=$SOURCE/tests/system/programs

setup() {
	isolate
	# Servers that give up root must be able to read their files, and the library when they start a program.
	WORK=$(mktemp -d /tmp/fabsock-test.XXXXXX)
	chmod 755 "$WORK"
	cd "$WORK" || return
	PORT=$(free_port)
	export HERE WORK PORT
}

teardown() {
	stop_all
	rm -rf "$WORK"
}

# serve NAME COMMAND...: starts a server under the preload, and waits until it listens on $PORT.
serve() {
	start_preloaded "$@"
	wait_for_port "$PORT"
}

# random_file NAME MEGABYTES
random_file() {
	head -c "$2M" /dev/urandom >"$1"
}

# repeated COUNT FILE: prints the checksum of so many copies.
repeated() {
	local count
	for ((count = 0; count < $1; count++)); do
		cat "$2"
	done | cksum
}

# start_nginx SERVER-BLOCKS
start_nginx() {
	cat >nginx.conf <<-END
		daemon off; worker_processes 2; pid $WORK/nginx.pid; error_log stderr notice; events {}
		http { access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000; root $WORK; $(nginx_paths)
		$1 }
	END
	serve nginx nginx -e stderr -c "$WORK/nginx.conf"
	NGINX=$STARTED
	export NGINX
}

# assert_downloads URL-OF-FILE FILE MEGABYTES [CURL-OPTION...]: fetches it 20 times over one connection.
assert_downloads() {
	local before
	before=$(interface_bytes)
	assert_equal "$(preloaded curl -sSf --noproxy '*' "${@:4}" "$1?[1-20]" | cksum)" "$(repeated 20 "$2")"
	assert_off_kernel $((20 * $3 << 20)) "$before"
}

# assert_echoes COMMAND...: a server and a client in some language, which print how many bytes came back intact.
assert_echoes() {
	serve server "$@" server "$PORT"
	assert_equal "$(preloaded "$@" client "$PORT")" "40960000 bytes came back"
	assert_off_kernel 81920000
}
