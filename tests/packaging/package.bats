#!/usr/bin/env bats
# Builds the Debian packages from a clone, and uses them on a throwaway copy of this machine: make check-package
# DEBS names a folder with packages that are built already.

load ../lib/helpers
load ../lib/conformance
load ../lib/machine

DROP_INS=/usr/share/fabsock/systemd

setup_file() {
	[[ -z ${DEBS:-} && -e $SOURCE/.git ]] && command -v dh >/dev/null || return 0
	unset MAKEFLAGS MFLAGS MAKELEVEL
	export DEBS=$BATS_FILE_TMPDIR
	git clone -q "$SOURCE" "$DEBS/source"
	(cd "$DEBS/source" && dpkg-buildpackage --no-sign >/dev/null)
	rm -rf "$DEBS/source"
}

setup() {
	[[ ${DEBS:-} ]] || skip "building the packages needs a git checkout and debhelper"
}

copy_machine() {
	private_machine usr var
	unset FABSOCK_CONFIG
	limited dpkg --purge libfabsock-dev libfabsock0 fabsock 2>/dev/null
}

install_package() {
	copy_machine
	limited dpkg --install "$DEBS"/fabsock_*.deb
}

# turn_on UNIT DROP-IN: the manual's recipe.
turn_on() {
	need systemd-analyze
	limited mkdir -p "/etc/systemd/system/$1.d"
	limited ln -s "$DROP_INS/$2" "/etc/systemd/system/$1.d/fabsock.conf"
	run -0 limited systemd-analyze verify --man=no "$1"
	[[ $output != *fabsock* ]]
}

start_unit() {
	start unit "$SOURCE/tests/packaging/start-unit" "$1"
}

# as USER COMMAND...: runs a client under the installed fabsock.
as() {
	limited setpriv --reuid "$1" --regid nogroup --clear-groups /usr/bin/fabsock run --upgrade-wait 5000 -- "${@:2}"
}

# count_as USER: counts to 20000, in about 700000 bytes.
count_as() {
	as "$1" redis-benchmark -q -c 2 -n 20000 incr "$1" >/dev/null
	assert_equal "$(limited redis-cli get "$1")" 20000
}

@test "lintian finds nothing" {
	need lintian
	DEADLINE=300 limited lintian --allow-root --fail-on error,warning "$DEBS"/*.changes
}

@test "the packaged library conforms on shm" {
	dpkg-deb --extract "$DEBS"/fabsock_*.deb "$BATS_TEST_TMPDIR/root"
	PRELOAD_LIBRARY=$(find "$BATS_TEST_TMPDIR/root/usr/lib" -name libfabsock-preload.so) conforms_on shm
}

@test "the packages install, serve a program that links the library, and leave nothing when purged" {
	copy_machine
	limited dpkg --install "$DEBS"/{fabsock,libfabsock0,libfabsock-dev}_*.deb
	limited test -s /usr/share/bash-completion/completions/fabsock
	run -0 limited /usr/bin/fabsock run -- printenv LD_PRELOAD
	[[ $output == /usr/lib/*/libfabsock-preload.so ]]
	run -0 limited /usr/bin/fabsock bench --seconds 0.01 --transport sockets,rxd
	assert_equal "$(grep -cE '^(sockets|rxd)( +[0-9.]+){5}' <<<"$output")" 2
	# shellcheck disable=SC2016 # for the inner shell
	limited sh -c 'cc -o /var/tmp/echo "$0" $(pkg-config --cflags --libs fabsock)' "$SOURCE/examples/echo.c"
	assert_equal "$(limited /var/tmp/echo)" "100000 round trips over shm"

	limited dpkg --purge libfabsock-dev libfabsock0 fabsock
	assert_equal "$(limited find "$CHANGES" -path '*/changes/*fabsock*' ! -type c)" ""
	run -1 limited grep -q fabsock /etc/ld.so.cache
}

@test "installing the package turns nothing on" {
	need redis-server systemd-analyze
	install_package
	assert_equal "$(limited systemctl is-enabled fabsock-metrics.timer)" disabled
	run -0 limited systemd-analyze verify --man=no fabsock-metrics.timer fabsock-metrics.service
	[[ $output != *fabsock* ]]
	start_unit redis-server.service
	wait_for_port 6379
	# shellcheck disable=SC2016 # for the inner shell
	run -1 limited sh -c 'grep fabsock "/proc/$(pidof redis-server)/maps"'
}

@test "/etc/ld.so.preload lasts through an upgrade, and does not outlive the package" {
	install_package
	limited sh -c 'echo libm.so.6 /usr/lib/*/libfabsock-preload.so >/etc/ld.so.preload'
	run -0 limited dpkg --install "$DEBS"/fabsock_*.deb
	[[ $output != *ld.so:* ]]
	limited grep -q libfabsock-preload /proc/self/maps
	limited /usr/bin/fabsock off --all --persist
	run -0 limited dpkg --purge fabsock
	[[ $output != *ld.so:* ]]
	assert_equal "$(limited cat /etc/ld.so.preload 2>&1)" libm.so.6
	limited test ! -e /etc/fabsock
}

@test "a drop-in that outlives the package leaves its unit sound" {
	need pg_ctlcluster
	install_package
	turn_on postgresql@.service postgresql.conf
	limited dpkg --remove fabsock
	run -0 limited env SYSTEMD_LOG_LEVEL=debug systemd-analyze verify --man=no postgresql@1-main.service
	assert_contains "$output" "--skip-systemctl-redirect 1-main start"
	[[ $output != *libexec/fabsock* ]]
}

@test "Redis is accelerated in the sandbox of its own unit, for users inside and outside its namespace" {
	need redis-server
	install_package
	turn_on redis-server.service redis-server.conf
	start_unit redis-server.service
	wait_for_port 6379
	for user in root redis www-data; do
		before=$(interface_bytes)
		count_as "$user"
		assert_off_kernel 700000 "$before"
	done
	assert_equal "$(limited redis-cli bgsave)" "Background saving started"
	wait_until limited grep -q "Background saving terminated with success" /var/log/redis/redis-server.log
	limited redis-cli shutdown
	wait "$STARTED"
}

@test "PostgreSQL is accelerated, though pg_ctlcluster clears the environment" {
	need pg_createcluster
	install_package
	version=$(find /usr/lib/postgresql -name initdb | cut -d / -f 5 | sort -n | tail -n 1)
	limited install -d -o postgres /run/postgresql
	limited pg_createcluster --port 5999 "$version" fabsock -- --auth trust --no-sync
	turn_on postgresql@.service postgresql.conf
	limited "$SOURCE/tests/packaging/start-unit" "postgresql@$version-fabsock.service" 3>&-
	before=$(interface_bytes)
	as www-data psql -X -h 127.0.0.1 -p 5999 -U postgres -Atc "select repeat('x', 999) from generate_series(1, 50000)" |
		uniq -c >"$BATS_TEST_TMPDIR/rows"
	grep -Eq '^ *50000 x{999}$' "$BATS_TEST_TMPDIR/rows"
	assert_off_kernel 50000000 "$before"
}

@test "nginx is accelerated, also after a binary upgrade" {
	need nginx curl
	install_package
	turn_on nginx.service nginx.conf
	limited sh -c 'head -c 1M /dev/zero >/var/www/html/file'
	limited "$SOURCE/tests/packaging/start-unit" nginx.service 3>&-
	wait_until limited test -s /run/nginx.pid
	limited /etc/init.d/nginx upgrade 3>&-
	wait_until limited test ! -e /run/nginx.pid.oldbin
	before=$(interface_bytes)
	assert_equal "$(as www-data curl -sSf --noproxy '*' 'http://127.0.0.1/file?[1-100]' | cksum)" \
		"$(head -c 100M /dev/zero | cksum)"
	assert_off_kernel $((100 << 20)) "$before"
}
