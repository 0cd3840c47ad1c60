#!/usr/bin/env bats
# The recipes of docs/containers.md, as written, under Docker and under Podman with crun. It runs in a guest; see `run`.

load ../../lib/helpers

REDIS_IMAGE=redis:7-bookworm

# recipe LANGUAGE WORD: the block of the page that has the word.
recipe() {
	awk -v fence="\`\`\`$1" -v word="$2" '
		$0 == "```" { if (inside && index(block, word)) printf "%s", block; inside = 0 }
		inside { block = block $0 "\n" }
		$0 == fence { inside = 1; block = "" }' "$SOURCE/docs/containers.md"
}

# The guest has no registry, so its images are made of its own files. They have no libsodium.
make_image() {
	mkdir -p /mnt/image/{bin,tmp}
	ldd /usr/bin/redis-{server,cli} | grep -oP '\s\K/\S+' | sort -u | xargs cp -L --parents -t /mnt/image \
		/usr/bin/redis-{server,cli,benchmark} /lib/*/lib{dl.so.2,pthread.so.0,rt.so.1}
	cp /bin/busybox /mnt/image/bin
	chroot /mnt/image /bin/busybox --install -s /bin
}

setup_file() {
	[[ $HOSTNAME == guest1 ]] || skip "it changes the machine, so it runs only under make check-guests"
	[[ -e /mnt/image ]] || make_image
	cp -R /mnt/bundle /opt/fabsock
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
}

teardown() {
	[[ $HOSTNAME == guest1 && $BATS_TEST_DESCRIPTION == *Podman* ]] || return 0
	podman ps -a --format '{{.Names}} {{.Status}}'
	podman logs --tail 60 cache-redis
	podman logs --tail 10 load | tail -c 500
}

# import_image RUNTIME
import_image() {
	tar -cf image.tar -C /mnt/image .
	limited "$1" import -c 'CMD ["redis-server", "--protected-mode", "no"]' -c 'ENV PATH=/usr/bin:/bin' image.tar "$REDIS_IMAGE"
}

commands_served() {
	"${INSIDE[@]}" redis-cli info stats | grep -oP 'total_commands_processed:\K\d+'
}

has_served() {
	(($(commands_served) > $1))
}

# is_fast RUNTIME CONTAINER: its Redis serves requests that its network interface does not see.
is_fast() {
	local INSIDE=(nsenter -n -t "$("$1" inspect -f '{{.State.Pid}}' "$2")") served before
	wait_for_port 6379
	POLL_SECONDS=1 wait_until has_served 20000
	served=$(commands_served) before=$(interface_bytes eth0)
	POLL_SECONDS=1 wait_until has_served $((served + 50000))
	# The kernel would send 71 bytes for each. Keep-alive probes go by the time, which an emulator takes a lot of.
	assert_below $(($(interface_bytes eth0) - before)) $((5 * 50000))
	INSIDE=()
	run -0 limited "$1" exec "$2" /opt/fabsock/fabsock status --json
	assert_equal "$(jq -r '.[].path' <<<"$output" | sort -u)" shm
	run -0 limited "$1" exec "$2" /opt/fabsock/fabsock doctor
	grep -E '^ok +meet' <<<"$output"
}

@test "the Compose recipe works under Docker" {
	systemctl start docker
	import_image docker
	recipe yaml x-fabsock >compose.yaml
	limited docker-compose -p recipe -f compose.yaml up -d
	is_fast docker recipe_cache_1
	limited docker kill recipe_load_1 recipe_cache_1
	systemctl stop docker.socket docker
	iptables -P FORWARD ACCEPT
}

@test "the init container's recipe works under Podman, for a client of another user" {
	printf '[network]\nnetwork_backend = "netavark"\n' >/etc/containers/containers.conf
	import_image podman
	podman tag "$REDIS_IMAGE" busybox
	recipe dockerfile FROM >Dockerfile
	limited podman build -q -t fabsock:0.3.0 -f Dockerfile /opt/fabsock
	install -d -m 777 /run/fabsock
	recipe yaml initContainers >pod.yaml
	# Podman 4.3 would restart the init container for ever.
	echo '  restartPolicy: OnFailure' >>pod.yaml
	limited podman kube play --network podman pod.yaml 3>&-
	address=$(podman inspect -f '{{.NetworkSettings.IPAddress}}' cache-redis)
	limited podman run -d --name load --user 1234 --cap-drop all --read-only -v /opt/fabsock:/opt/fabsock:ro \
		-v /run/fabsock:/run/fabsock -e FABSOCK_MEET=/run/fabsock "$REDIS_IMAGE" \
		/opt/fabsock/fabsock run -- redis-benchmark -h "$address" -t get -n 5000000 -q 3>&-
	is_fast podman cache-redis
	limited podman kill load cache-redis
}
