#!/usr/bin/env bats
# Servers with unusual habits: MariaDB has an io_uring, Erlang polls its epoll set, and PostgreSQL forks in a handler.

load programs
load postgres

# These servers are slow to start on a loaded machine.
export DEADLINE=240

@test "MariaDB stores and returns rows" {
	need mariadbd mariadb
	local options=(--no-defaults --datadir="$WORK/data" --user="$(id -un)" --innodb-log-file-size=8M)
	local client=(mariadb --no-defaults -h 127.0.0.1 -P "$PORT" -N) before
	mkdir data
	serve mariadb mariadbd "${options[@]}" --skip-grant-tables --bind-address=127.0.0.1 --port="$PORT" \
		--socket="$WORK/socket" --pid-file="$WORK/pid" --tmpdir="$WORK" --innodb-flush-log-at-trx-commit=0
	seq -f '%01000.0f' 5000 >rows
	limited "${client[@]}" -e 'create database test; create table test.t (id int primary key, line text)'
	before=$(interface_bytes)
	awk '{ print "insert into t values (" NR ", \"" $0 "\"); select line from t where id = " NR ";" }
		NR == 1000 { print "flush tables t for export; unlock tables;" }' rows | preloaded "${client[@]}" test | cmp - rows
	assert_off_kernel $((2 * 5000 * 1000)) "$before"
}

@test "RabbitMQ delivers messages" {
	local server=/usr/lib/rabbitmq/bin/rabbitmq-server epmd_port moved before
	need "$server" epmd
	/usr/bin/python3 -c 'import pika' || skip "pika is not installed"
	((${#INSIDE[@]})) || skip "RabbitMQ's other ports need a namespace"
	epmd_port=$((PORT + 1))
	start epmd epmd -address 127.0.0.1 -port "$epmd_port"
	wait_for_port "$epmd_port"
	echo '[].' >plugins
	serve rabbitmq HOME="$WORK" ERL_EPMD_PORT="$epmd_port" RABBITMQ_NODENAME=test@localhost RABBITMQ_DIST_PORT=$((PORT + 2)) \
		RABBITMQ_NODE_IP_ADDRESS=127.0.0.1 RABBITMQ_NODE_PORT="$PORT" RABBITMQ_MNESIA_BASE="$WORK/data" \
		RABBITMQ_LOG_BASE="$WORK" RABBITMQ_LOGS=- RABBITMQ_CONF_ENV_FILE="$WORK/none" RABBITMQ_CONFIG_FILE="$WORK/none" \
		RABBITMQ_ENABLED_PLUGINS_FILE="$WORK/plugins" RABBITMQ_ALLOW_INPUT=1 \
		RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='-noinput -start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none' "$server"
	before=$(interface_bytes)
	moved=$(preloaded /usr/bin/python3 "$HERE/amqp_client.py" "$PORT")
	assert_off_kernel "$moved" "$before"
}

standby_has() {
	[[ $(limited psql -p $((PORT + 1)) -Atc 'select count(*) from t' 2>&1) == "$1" ]]
}

@test "a PostgreSQL standby follows its primary" {
	need initdb postgres pg_basebackup psql
	((${#INSIDE[@]})) || skip "a second port needs a namespace"
	make_cluster "$PRELOAD_LIBRARY"
	local postgres=("${AS_POSTGRES[@]}" env LD_PRELOAD="$SANITIZER_RUNTIME $WORK/libfabsock-preload.so" postgres) before
	export PGPORT=$PORT
	start primary "${postgres[@]}" -D data
	wait_until limited pg_isready -q
	limited psql -qc 'create table t (line text)'
	mkdir -m 700 standby
	((EUID)) || chown nobody standby
	limited "${AS_POSTGRES[@]}" pg_basebackup -D standby -R -c fast --no-sync
	start standby "${postgres[@]}" -D standby -p $((PORT + 1))
	limited psql -qc "insert into t values ('')"
	wait_until standby_has 1
	before=$(interface_bytes)
	# Each commit waits for the standby, so that its stream is busy however slow the machine is.
	limited psql -qc "alter system set synchronous_standby_names = '*'" -c 'select pg_reload_conf()'
	limited psql -qc "do 'begin for i in 1..2000 loop
		insert into t select repeat(''x'', 1000) from generate_series(1, 10); commit; end loop; end'"
	wait_until standby_has 20001
	assert_off_kernel $((20000 * 1000)) "$before"
}
