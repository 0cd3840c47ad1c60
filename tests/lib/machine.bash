# A throwaway copy of this machine, for tests that change the whole host. Load it after helpers.

# private_machine [FOLDER...]: from here on `limited` and `start` run with a network and processes of their own, and in
# the root folder. What they write under /etc, /run and these top folders lands in $CHANGES, and is lost with the test.
private_machine() {
	((EUID == 0)) || skip "a private machine needs root"
	local namespaces=(unshare --mount --net --pid --mount-proc --kill-child)
	"${namespaces[@]}" true || skip "no namespace can be made"
	CHANGES=$BATS_TEST_TMPDIR/changes
	mkdir "$CHANGES"
	# shellcheck disable=SC2016 # for the inner shell
	start machine "${namespaces[@]}" bash -ec '
		mount -t tmpfs changes "$0"
		mount -t tmpfs -o mode=755 run /run
		for folder; do
			mkdir "$0/$folder" "$0/$folder.work"
			mount -t overlay -o "lowerdir=/$folder,upperdir=$0/$folder,workdir=$0/$folder.work" overlay "/$folder"
		done
		ip link set lo up
		trap exit TERM
		echo ready
		sleep 3600 & wait' "$CHANGES" etc "$@"
	wait_until grep -qs ready "$BATS_TEST_TMPDIR/machine.log"
	MACHINE=$(pgrep -P "$STARTED")
	# shellcheck disable=SC2034 # for the helpers
	INSIDE=(nsenter -t "$MACHINE" --mount --net --pid)
}
