#!/usr/bin/env bats
# Devices that come and go while streams run. This runs inside the guest: see `make check-rdma`.

load ../../lib/helpers
load requester

ADDRESS=192.0.2.1
export DEADLINE=60 POLL_SECONDS=0.5

setup() {
	[[ ${RDMA_DEVICE:-} ]] || fail "these tests run only in the guest"
	[[ -e /sys/class/infiniband/rdma0 ]] || add_device rdma0 d0
	cd "$BATS_TEST_TMPDIR" || return
	PORT=$(free_port)
	export FABSOCK_TRANSPORT=hardware,sockets FABSOCK_LOG=1
}

teardown() {
	stop_all
	ip link set d0 up
	ip link delete bond1 2>/dev/null || true
}

# add_device NAME INTERFACE
add_device() {
	rdma link add "$1" type "$RDMA_DEVICE" netdev "$2"
}

begin() {
	start_preloaded server "$REQUESTER" serve "$ADDRESS" "$PORT"
	start_preloaded client "$REQUESTER" ask "$ADDRESS" "$PORT" 2
}

# bats test_tags=siw
@test "streams move to a host's first device" {
	rdma link delete rdma0
	begin
	moves_to sockets
	add_device rdma0 d0
	moves_to hardware
}

# The address stays usable within the guest.
@test "streams move to a port that was down at first" {
	ip link set d0 down
	wait_until grep -q DOWN /sys/class/infiniband/rdma0/ports/1/state
	begin
	moves_to sockets
	ip link set d0 up
	moves_to hardware
}

# bats test_tags=siw
@test "streams let go of a device that is removed, and return with it" {
	begin
	moves_to hardware
	# With a software device, this returns only when both programs have closed it.
	start removal rdma link delete rdma0
	wait_until has_ended "$STARTED"
	moves_to sockets
	add_device rdma0 d0
	moves_to hardware
}

@test "streams return after a bond's failover" {
	ADDRESS=198.51.100.1
	ip link add bond1 type bond mode active-backup fail_over_mac active
	for port in first second; do
		ip link add $port master bond1 type dummy
	done
	ip address add $ADDRESS/24 dev bond1
	ip link set bond1 up
	add_device bonded bond1
	begin
	moves_to hardware
	ip link set bond1 type bond active_slave second
	wait_until grep -q 'trunk has ended' client.log
	run_for 2
	moves_to hardware
}
