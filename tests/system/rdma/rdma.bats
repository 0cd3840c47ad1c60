#!/usr/bin/env bats
# Runs inside the guest: see `make check-rdma`. The tag `short` marks what CI runs, and `siw` what also runs on iWARP.

load ../../lib/helpers
load ../../lib/conformance

ADDRESS=192.0.2.1
DEVICE=/sys/class/infiniband/rdma0
MB=$((1 << 20))
export DEADLINE=30 POLL_SECONDS=0.3

setup() {
	[[ ${RDMA_DEVICE:-} ]] || fail "these tests run only in the guest"
	[[ -e $DEVICE ]] || rdma link add rdma0 type "$RDMA_DEVICE" netdev d0
	[[ $RDMA_DEVICE != rxe ]] || echo 0 >"$DEVICE/ports/1/hw_counters/lifespan"
	cd "$BATS_TEST_TMPDIR" || return
	PORT=$(free_port)
	PACKETS=$(device_packets)
	# Traffic on the kernel would take the one core from the loading of libfabric.
	export FABSOCK_TRANSPORT=hardware FABSOCK_UPGRADE_WAIT=5000
}

teardown() {
	stop_all
	[[ ! -e trace ]] || tail -n 30 trace
}

device_packets() {
	if [[ $RDMA_DEVICE == rxe ]]; then cat "$DEVICE/ports/1/hw_counters/sent_pkts"; else echo 0; fi
}

# device_has_sent PACKETS: since the test began. siw has no counters.
device_has_sent() {
	[[ $RDMA_DEVICE != rxe ]] || (($(device_packets) - PACKETS >= $1))
}

# conformance [NAME...]: one case may send 2.5 GB, and the emulated device carries 8 MB a second.
conformance() {
	CONFORMANCE_ADDRESS=$ADDRESS CONFORMANCE_HEAT_SECONDS=20 \
		"$CONFORMANCE/run" --preload "$PRELOAD_LIBRARY" --require-fast --timeout 480 "$@"
	device_has_sent 100
}

# conformance_of FILE...
conformance_of() {
	local names
	mapfile -t names < <(cd "$CONFORMANCE/cases" && cases_in "$@")
	conformance "${names[@]}"
}

# begin_transfer [WRAPPER...]: a stream that flows until finish_transfer.
begin_transfer() {
	local traffic=(env FABSOCK_LOG_FILE="$PWD/trace" LD_PRELOAD="$PRELOAD" "$BUILD/tests/system/hosts/traffic")
	start receiver "$@" "${traffic[@]}" listen "$ADDRESS" "$PORT" receive
	RECEIVER=$STARTED
	wait_for_port "$PORT"
	start sender "$@" "${traffic[@]}" connect "$ADDRESS" "$PORT" send "$MB" gate
}

finish_transfer() {
	touch gate
	wait_until has_ended "$RECEIVER"
	wait_until has_ended "$STARTED"
	[[ $(<sender.log) =~ ^[0-9]+\ [0-9a-f]{32}$ ]]
	assert_equal "$(head -n 1 receiver.log)" "$(<sender.log)"
}

# Bytes cross the loopback interface, but not in the stream's own connection.
has_left_the_kernel() {
	local kernel interface
	kernel=$(kernel_bytes "$PORT") interface=$(interface_bytes)
	sleep 0.5
	((kernel == $(kernel_bytes "$PORT") && $(interface_bytes) > interface + MB / 4))
}

queue_pairs() {
	rdma resource show qp | grep -c 'type RC'
}

is_on_rdma() {
	(($(queue_pairs) == 2)) || return
	if [[ $RDMA_DEVICE == rxe ]]; then device_has_sent 2000; else has_left_the_kernel; fi
}

kernel_has_carried() {
	(($(kernel_bytes "$PORT") >= $1))
}

has_said_or_ended() {
	grep -qx "$2" "$1.log" || has_ended "$STARTED"
}

# bats test_tags=short, siw
@test "links work on verbs" {
	limited "$BUILD/tests/system/link/fabric_test" hardware "::ffff:$ADDRESS"
	device_has_sent 1000
}

@test "links for a loopback connection take the device too" {
	limited "$BUILD/tests/system/link/fabric_test" hardware ::1
	device_has_sent 1000
}

# bats test_tags=siw
@test "fabsock_rstream works on verbs" {
	[[ -x $BUILD/tests/system/link/provider_test ]] || skip "this libfabric has no FI_EP_SOCK_STREAM"
	FI_PROVIDER_PATH=$BUILD/rstream/provider/.libs limited "$BUILD/tests/system/link/provider_test" verbs "$ADDRESS"
	device_has_sent 1000
}

# bats test_tags=siw
@test "the transfer and closing cases pass" {
	conformance_of 1_transfer.py 2_closing.py
}

# bats test_tags=short
@test "a child forked after RDMA was used gets it too, and descriptors stay low" {
	conformance data_outlives_the_writer descriptor_numbers_stay_lowest_first
}

# bats test_tags=siw
@test "the waiting and process cases pass" {
	conformance_of 3_waiting.py 4_processes.py
}

# bats test_tags=siw
@test "the transition and habit cases pass" {
	conformance_of 5_transitions.py 6_habits.py
}

# bats test_tags=siw
@test "a burst of small writes needs no credits" {
	conformance --cases "$SOURCE/tests/system/rdma/cases"
}

# bats test_tags=siw
@test "a sample of the cases passes on verbs;ofi_rxm" {
	FABSOCK_TRANSPORT='ofi:verbs;ofi_rxm' conformance bulk_both_ways half_close send_queue_shows data_outlives_the_writer
}

# bats test_tags=siw
@test "500 streams of an ordinary user are fast at once on one trunk, within 8 MiB of locked memory" {
	chmod 755 .
	start streams prlimit --memlock=$((8 * MB)) setpriv --reuid 65534 --regid 65534 --clear-groups \
		env -u FABSOCK_UPGRADE_WAIT -u XDG_CONFIG_HOME HOME=/nonexistent LD_PRELOAD="$PRELOAD" \
		CONFORMANCE_ADDRESS=$ADDRESS CONFORMANCE_HEAT_SECONDS=120 CONFORMANCE_REQUIRE_FAST=1 \
		"$SOURCE/tests/system/rdma/many_streams.py" 500 gate
	DEADLINE=240 wait_until has_said_or_ended streams fast
	assert_equal "$(<streams.log)" fast
	grep -Eqx 'CapEff:\s+0+' "/proc/$STARTED/status"
	assert_equal "$(queue_pairs)" 2
	local pinned
	pinned=$(awk '$1 == "VmPin:" { print $2 }' "/proc/$STARTED/status")
	echo "# $pinned KiB are locked" >&3
	assert_below 511 "$pinned"
	assert_below "$pinned" 2048
	touch gate
	wait_until has_ended "$STARTED"
	assert_equal "$(<streams.log)" $'fast\ndone'
	device_has_sent $((2 * 500 * 9001 / 4096))
}

# bats test_tags=short
@test "Redis counts every request" {
	need redis-server redis-benchmark redis-cli
	start_preloaded redis redis-server --bind "$ADDRESS" --port "$PORT" --save '' --protected-mode no
	wait_for_port "$PORT"
	preloaded redis-benchmark -h "$ADDRESS" -p "$PORT" --csv -c 4 -n 2000 incr counter
	assert_equal "$(preloaded redis-cli -h "$ADDRESS" -p "$PORT" get counter)" 2000
	# The four clients' requests may share a packet on the trunk, and so may their replies.
	device_has_sent $((3000 / 4))
}

@test "nginx sends a file to curl" {
	need nginx curl
	head -c "$MB" /dev/urandom >file
	echo "daemon off; user root; pid $PWD/pid; error_log stderr; events {}
		http { access_log off; sendfile on; root $PWD; $(nginx_paths) server { listen $ADDRESS:$PORT; } }" >nginx.conf
	start_preloaded nginx nginx -e stderr -c "$PWD/nginx.conf"
	wait_for_port "$PORT"
	assert_equal "$(preloaded curl -sSf "http://$ADDRESS:$PORT/file?[1-20]" | cksum)" \
		"$(for _ in {1..20}; do echo file; done | xargs cat | cksum)"
	# A packet holds 4 KiB at most.
	device_has_sent $((10 * MB / 4096))
}

# bats test_tags=short, siw
@test "deleting the device in mid-transfer loses nothing" {
	begin_transfer
	wait_until is_on_rdma
	local before
	before=$(kernel_bytes "$PORT")
	# With a software device, this returns only when both programs have ended.
	rdma link delete rdma0 3>&- &
	wait_until kernel_has_carried $((before + 2 * MB))
	finish_transfer
	wait $!
}

# bats test_tags=short
@test "without locked memory a stream stays on the kernel, and the reason names the limit" {
	begin_transfer setpriv --bounding-set -ipc_lock prlimit --memlock=65536
	wait_until grep -q RLIMIT_MEMLOCK trace
	finish_transfer
}

@test "without locked memory a stream takes the next transport" {
	FABSOCK_TRANSPORT=hardware,sockets begin_transfer setpriv --bounding-set -ipc_lock prlimit --memlock=65536
	wait_until has_left_the_kernel
	finish_transfer
	assert_equal "$(device_packets)" "$PACKETS"
}

@test "without the device a stream takes the next transport" {
	rdma link delete rdma0
	FABSOCK_TRANSPORT=hardware,sockets begin_transfer
	wait_until has_left_the_kernel
	finish_transfer
}
