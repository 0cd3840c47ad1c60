#!/usr/bin/env bats
# Programs that pass a connection between processes: PostgreSQL, OpenSSH and rsync.

load programs
load postgres

start_postgres() {
	need initdb postgres pgbench psql
	make_cluster "$PRELOAD_LIBRARY"
	export PGPORT=$PORT
	start postgres "${AS_POSTGRES[@]}" env LD_PRELOAD="$SANITIZER_RUNTIME $WORK/libfabsock-preload.so" postgres -D data
	wait_until limited pg_isready -q
}

@test "PostgreSQL balances pgbench's books" {
	start_postgres
	preloaded pgbench -i -q
	local before
	before=$(interface_bytes)
	run -0 preloaded pgbench -c 2 -t 3000
	assert_contains "$output" "actually processed: 6000/6000"
	run -0 preloaded psql -Atc "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts)
		from pgbench_history"
	assert_equal "$output" "6000|t"
	assert_off_kernel $((6000 * 650)) "$before"
}

@test "PostgreSQL copies a table in and out, and runs a program in between" {
	start_postgres
	seq -f '%0200.0f' 200000 >rows
	preloaded psql -v ON_ERROR_STOP=1 -q <<-'END'
		create table lines (line text collate "C");
		\copy lines from rows
		\copy (select * from lines order by line) to copied
	END
	cmp rows copied
	assert_off_kernel $((2 * 200000 * 201))
	preloaded psql -v ON_ERROR_STOP=1 -q <<-'END'
		\copy lines to /dev/null
		copy lines from program 'echo 1';
		\copy (select * from lines order by line) to copied
	END
	echo 1 | cat rows - | cmp - copied
}

make_tree() {
	local index
	mkdir -p tree/folder
	random_file tree/large 24
	for index in {1..100}; do
		head -c $((index * 997)) /dev/urandom >"tree/folder/$index"
	done
}

start_sshd() {
	need sshd ssh ssh-keygen rsync
	# sshd insists on this folder; a mount namespace supplies it without touching the host's.
	local private=()
	if ((EUID == 0)) && [[ ! -d /run/sshd ]]; then
		unshare -m true || skip "/run/sshd is missing"
		private=(unshare -m sh -c 'mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec "$@"' sh)
	fi
	ssh-keygen -q -t ed25519 -N '' -f host_key
	ssh-keygen -q -t ed25519 -N '' -f user_key
	start sshd "${private[@]}" env LD_PRELOAD="$PRELOAD" "$(command -v sshd)" -D -e -f /dev/null -h "$WORK/host_key" \
		-o "ListenAddress 127.0.0.1:$PORT" -o "AuthorizedKeysFile $WORK/user_key.pub" -o 'StrictModes no' \
		-o 'PidFile none' -o 'PasswordAuthentication no' -o 'KbdInteractiveAuthentication no'
	wait_for_port "$PORT"
	echo "[127.0.0.1]:$PORT $(<host_key.pub)" >known_hosts
	SSH="ssh -F none -p $PORT -i $WORK/user_key -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes"
	SSH+=" -o UserKnownHostsFile=$WORK/known_hosts"
}

@test "rsync copies a tree through OpenSSH, on kernel TCP" {
	start_sshd
	make_tree
	run -0 limited "$FABSOCK" run --report -- rsync -a -e "$SSH" tree/ "127.0.0.1:$WORK/copy/"
	diff -r tree copy
	# sshd passes the connection through exec.
	assert_contains "$output" "1 no-peer"
	assert_below $((24 << 20)) "$(interface_bytes)"
}

@test "rsync copies a tree through OpenSSH when every stream is busy from its first byte" {
	export FABSOCK_UPGRADE_AFTER=0 FABSOCK_UPGRADE_WAIT=200
	start_sshd
	make_tree
	preloaded rsync -a -e "$SSH" "127.0.0.1:$WORK/tree/" copy/
	diff -r tree copy
}

@test "rsync's daemon sends and receives a tree" {
	need rsync
	make_tree
	printf '%s\n' "log file = $WORK/log" "[work]" "path = $WORK" "read only = no" >rsyncd.conf
	((EUID)) && echo "use chroot = no" >>rsyncd.conf || printf '%s\n' "uid = 0" "gid = 0" >>rsyncd.conf
	serve rsync rsync --daemon --no-detach --address 127.0.0.1 --port "$PORT" --config rsyncd.conf
	limited "$FABSOCK" run --report -- rsync -a "rsync://127.0.0.1:$PORT/work/tree/" fetched/ 2>report
	limited "$FABSOCK" run --report -- rsync -a fetched/ "rsync://127.0.0.1:$PORT/work/stored/" 2>>report
	cat report
	diff -r tree fetched
	diff -r tree stored
	# The receiver reads in one process and writes in another, which only the kernel can serve.
	assert_equal "$(grep -c 'kernel  *1 stream' report)" 2
}
