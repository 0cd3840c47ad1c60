#!/usr/bin/env bats
# Builds the RPM packages from the tarball, and uses their files: make check-rpm

load ../lib/helpers

setup_file() {
	need rpmbuild rpm2cpio cpio
	unset MAKEFLAGS MFLAGS MAKELEVEL
	make -s -C "$BUILD" dist >/dev/null
	VERSION=$(sed -n 's/^PACKAGE_VERSION = //p' "$BUILD/Makefile")
	# On Debian rpm does not know what is installed.
	rpmbuild --quiet --nodeps --define "_topdir $BATS_FILE_TMPDIR" -tb "$BUILD/fabsock-$VERSION.tar.gz"
	export RPMS=$BATS_FILE_TMPDIR/RPMS/$HOSTTYPE VERSION ROOT=$BATS_FILE_TMPDIR/root
	for package in "$RPMS"/*.rpm; do
		rpm2cpio "$package" | cpio --quiet -id -D "$ROOT"
	done
}

@test "no file is in two packages, and the settings file survives an upgrade" {
	assert_equal "$(rpm -qlp "$RPMS"/*.rpm | grep -v /.build-id | sort | uniq -d)" ""
	assert_contains "$(rpm -qp --qf '[%{FILEFLAGS:fflags} %{FILENAMES}\n]' "$RPMS/fabsock-$VERSION"-*.rpm)" \
		"cn /etc/fabsock/fabsock.conf"
}

@test "the packaged command and library carry Redis, and find their modules" {
	need redis-server redis-benchmark
	run -0 limited "$ROOT/usr/bin/fabsock" bench --seconds 0.01 --transport sockets,rxd
	assert_equal "$(grep -cE '^(sockets|rxd)( +[0-9.]+){5}' <<<"$output")" 2
	need_isolation
	under=("$ROOT/usr/bin/fabsock" run --upgrade-wait 10000 --)
	start redis "${under[@]}" redis-server --bind 127.0.0.1 --save ''
	wait_for_port 6379
	limited "${under[@]}" redis-benchmark -q -c 2 -n 20000 incr counter
	assert_equal "$(limited redis-cli get counter)" 20000
	assert_off_kernel 700000
}
