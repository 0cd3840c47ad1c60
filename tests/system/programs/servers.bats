#!/usr/bin/env bats
# Redis, nginx, iperf3, HAProxy and memcached, unmodified and with the default settings.

load programs

start_redis() {
	need redis-server redis-cli redis-benchmark
	serve "$1" redis-server --bind 127.0.0.1 --port "$PORT" --save '' --dir "$WORK" --dbfilename "$1.rdb" \
		--repl-diskless-sync-delay 0 --enable-debug-command yes "${@:2}"
}

redis() {
	preloaded redis-cli -p "$PORT" "$@"
}

redis_shows() {
	redis info | grep -q "^$1"
}

counter_has_passed() {
	(($(redis get counter) + 0 >= $1))
}

@test "Redis counts every request of redis-benchmark's 20 clients" {
	start_redis redis
	preloaded redis-benchmark -p "$PORT" -q -c 20 -n 200000 incr counter
	assert_equal "$(redis get counter)" 200000
	assert_off_kernel $((200000 * 35))
}

@test "redis-cli gets back the large value that it stored" {
	start_redis redis
	random_file value 4
	redis -x set key <value
	assert_equal "$(redis --raw -D '' -r 30 get key | cksum)" "$(repeated 30 value)"
	assert_off_kernel $((31 * 4 << 20))
}

@test "Redis stays fast through BGSAVE, and its replica gets every write" {
	local primary=$PORT
	start_redis primary
	start_preloaded load redis-benchmark -p "$PORT" -q -c 4 -n 300000 incr counter
	local load=$STARTED
	wait_until counter_has_passed 5000
	redis bgsave
	PORT=$(free_port)
	start_redis replica --replicaof 127.0.0.1 "$primary"
	wait_until redis_shows master_link_status:up
	wait_until has_ended "$load"
	wait_until counter_has_passed 300000
	assert_equal "$(redis get counter)" 300000
	assert_equal "$(redis debug digest)" "$(PORT=$primary redis debug digest)"
	PORT=$primary wait_until redis_shows rdb_bgsave_in_progress:0
	redis-check-rdb primary.rdb
	assert_off_kernel $((300000 * 35))
}

@test "nginx sends a file to curl with sendfile" {
	need nginx curl
	random_file file 8
	start_nginx "server { listen 127.0.0.1:$PORT; }"
	assert_downloads "http://127.0.0.1:$PORT/file" file 8
}

@test "nginx serves curl over TLS" {
	need nginx curl openssl
	random_file file 4
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1 \
		-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem
	start_nginx "server { listen 127.0.0.1:$PORT ssl;
		ssl_certificate $WORK/certificate.pem; ssl_certificate_key $WORK/key.pem; }"
	assert_downloads "https://127.0.0.1:$PORT/file" file 4 --cacert certificate.pem
}

# Sets $received from the report of a run of wrk.
assert_wrk_saw_the_page() {
	[[ $1 != *Non-2xx* && $1 =~ checked\ ([0-9]+),\ wrong\ 0 ]] || fail "$1"
	received=$((BASH_REMATCH[1] * $(stat -c %s page)))
	((received > 0))
}

@test "nginx gives wrk the right page on every request" {
	need nginx wrk
	seq 2000 >page
	start_nginx "server { listen 127.0.0.1:$PORT; }"
	run -0 preloaded wrk -t 1 -c 8 -d 3 --timeout 60 -s "$HERE/check_page.lua" "http://127.0.0.1:$PORT/page"
	assert_wrk_saw_the_page "$output"
	[[ $output != *"Socket errors"* ]]
	assert_off_kernel "$received"
}

start_proxy() {
	local backend
	backend=$(free_port)
	start_nginx "upstream backend { server 127.0.0.1:$backend; keepalive 16; keepalive_requests 100000000; }
		server { listen 127.0.0.1:$backend; }
		server { listen 127.0.0.1:$PORT; proxy_http_version 1.1; proxy_set_header Connection '';
			location / { proxy_pass http://backend; } }"
}

@test "nginx proxies a file" {
	need nginx curl
	random_file file 8
	start_proxy
	assert_downloads "http://127.0.0.1:$PORT/file" file 8
}

has_a_fast_stream() {
	limited "$FABSOCK" status --json "$1" | grep -q '"path": "shm"'
}

@test "nginx reloads under load, as a proxy, without a wrong page" {
	need nginx wrk curl
	seq 2000 >page
	start_proxy
	start_preloaded wrk wrk -t 1 -c 4 -d 600 --timeout 60 -s "$HERE/check_page.lua" "http://127.0.0.1:$PORT/page"
	local wrk=$STARTED worker workers
	for _ in 1 2; do
		wait_until has_a_fast_stream "$wrk"
		workers=$(pgrep -P "$NGINX")
		kill -HUP "$NGINX"
		for worker in $workers; do
			wait_until has_ended "$worker"
		done
	done
	wait_until has_a_fast_stream "$wrk"
	kill -INT "$wrk"
	wait_until has_ended "$wrk"
	assert_wrk_saw_the_page "$(<"$BATS_TEST_TMPDIR/wrk.log")"
	run -1 grep -E '\[(alert|crit|emerg)\]|exited on signal' "$BATS_TEST_TMPDIR/nginx.log"
	random_file file 8
	assert_downloads "http://127.0.0.1:$PORT/file" file 8
}

@test "iperf3 moves a gigabyte each way" {
	need iperf3 jq
	serve iperf3 iperf3 -s -B 127.0.0.1 -p "$PORT"
	run -0 preloaded iperf3 -c 127.0.0.1 -p "$PORT" -n 1G --bidir -J
	# iperf3 stops reading when the sender has finished, so some megabytes may go uncounted.
	jq -e '.error == null and .end.sum_received.bytes + .end.sum_received_bidir_reverse.bytes > 1e9' <<<"$output"
	assert_off_kernel $((1 << 30))
}

@test "HAProxy splices a file from nginx to curl, having given up the right to start threads" {
	need haproxy nginx curl
	random_file file 8
	start_nginx "server { listen 127.0.0.1:$PORT; }"
	local backend=$PORT
	PORT=$(free_port)
	cat >haproxy.cfg <<-END
		global
		  maxconn 100
		  nbthread 4
		  $( ((EUID)) || echo user nobody)
		listen relay
		  mode tcp
		  option splice-request
		  option splice-response
		  timeout connect 60s
		  timeout client 60s
		  timeout server 60s
		  bind 127.0.0.1:$PORT
		  server nginx 127.0.0.1:$backend
	END
	serve haproxy haproxy -db -f haproxy.cfg
	assert_downloads "http://127.0.0.1:$PORT/file" file 8
}

@test "memcached returns what four clients store" {
	need memcached
	serve memcached memcached -l 127.0.0.1 -p "$PORT" -U 0 -u nobody
	run -0 preloaded python3 "$HERE/memcached_client.py" "$PORT"
	assert_equal "$output" "40960000 bytes came back"
	assert_off_kernel 81920000
}
