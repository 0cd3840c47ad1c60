# A throw-away PostgreSQL cluster in $WORK, for the tests and the benchmark.

POSTGRES_PROGRAMS=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
PATH=$POSTGRES_PROGRAMS:$PATH
export PGHOST=127.0.0.1 PGUSER=test PGDATABASE=postgres PGSSLMODE=disable

# PostgreSQL refuses to run as root.
AS_POSTGRES=()
((EUID)) || AS_POSTGRES=(setpriv --reuid nobody --regid nogroup --clear-groups)

# Makes the cluster, and a copy of the library that its user can read.
make_cluster() {
	mkdir "$WORK/data"
	((EUID)) || chown nobody "$WORK/data"
	"${AS_POSTGRES[@]}" initdb --no-sync --no-locale -A trust -U test "$WORK/data" >/dev/null
	printf '%s\n' "listen_addresses = '127.0.0.1'" "unix_socket_directories = ''" "fsync = off" >>"$WORK/data/postgresql.conf"
	install -m 755 "$1" "$WORK/libfabsock-preload.so"
}
