/* Paths, and why a stream is not on a faster one. The numbers cross the wire and the status table: only append. */
#pragma once

enum path { PATH_KERNEL, PATH_SHM, PATH_HARDWARE, PATH_SOCKETS, PATH_RXD, PATH_OFI, PATH_COUNT };

/* X(constant, name for programs, words for people) */
#define REASONS(X)                                                                                                     \
	X(NONE, "none", "it is on the first transport that it may use")                                                \
	X(NOT_BUSY, "not-busy", "it has not been busy")                                                                \
	X(UPGRADING, "upgrading", "it is busy and its upgrade is under way")                                           \
	X(NO_PEER, "no-peer", "the peer did not answer: it runs without fabsock, is not busy, or cannot upgrade")      \
	X(STRANGER, "stranger", "the process that answered belongs to another user than the peer's socket")            \
	X(VERSION, "version", "the peer runs a fabsock with other formats")                                            \
	X(NO_TRANSPORT, "no-transport", "the two ends have no transport in common")                                    \
	X(NO_LIBFABRIC, "no-libfabric", "libfabric could not be loaded")                                               \
	X(NO_PROVIDER, "no-provider", "libfabric has no such provider or device for this address")                     \
	X(MEMLOCK, "memlock", "registered memory ran out: raise RLIMIT_MEMLOCK (ulimit -l)")                           \
	X(LINK_FAILED, "link-failed", "its link failed or stalled")                                                    \
	X(NO_KEY, "no-key", "the peer is on another host and there is no key file: run fabsock keygen")                \
	X(BAD_KEY, "bad-key", "the key file is damaged or of an unknown version")                                      \
	X(OPEN_KEY, "open-key", "all can read the key file, or its group can change it: chmod 600 or 440 it")          \
	X(WRONG_KEY, "wrong-key", "the peer's key is not ours")                                                        \
	X(NO_SODIUM, "no-libsodium", "libsodium could not be loaded")                                                  \
	X(NETWORK, "network", "the peer's address is outside FABSOCK_NETWORKS")                                        \
	X(PORT, "port", "its ports are outside FABSOCK_PORTS")                                                         \
	X(SLOW_READER, "slow-reader", "the reader left a full window unread, and the kernel buffers more")             \
	X(IDLE, "idle", "it has been idle")                                                                            \
	X(MEMORY, "memory", "ring memory ran out: see FABSOCK_MEMORY and ulimit -v")                                   \
	X(DESCRIPTORS, "descriptors", "descriptors ran short: raise RLIMIT_NOFILE (ulimit -n)")                        \
	X(NO_THREAD, "no-thread", "the process may not start a thread")                                                \
	X(PRIVILEGES, "privileges", "the process made a call that an extra thread would disturb")                      \
	X(SECCOMP, "seccomp", "the process installed a seccomp filter")                                                \
	X(SHARED, "shared", "more than one process uses it")                                                           \
	X(EXEC, "exec", "it was inherited through exec, and another program may hold it")                              \
	X(PASSED, "passed", "it was passed by SCM_RIGHTS, and another process may hold it")                            \
	X(STDIO, "stdio", "it is used through stdio, or as descriptor 0, 1 or 2")                                      \
	X(ASYNC_IO, "async-io", "it goes through AIO, or an io_uring of the process may use sockets")                  \
	X(EPOLL, "epoll", "it is in an epoll set that only the kernel can serve")                                      \
	X(FEATURE, "feature", "it uses a socket feature that only the kernel has")                                     \
	X(CLOSED, "closed", "one end has shut it down or closed it")                                                   \
	X(PEER_DIED, "peer-died", "the peer's process died")                                                           \
	X(PEER_BROKEN, "peer-broken", "the peer broke the protocol")                                                   \
	X(PEER_LEFT, "peer-left", "the peer went back to kernel TCP; its own status says why")                         \
	X(REQUESTED, "requested", "the program asked for kernel TCP")                                                  \
	X(SIDE_PORT, "side-port", "all of FABSOCK_SIDE_PORTS are taken")                                               \
	X(DIRECT, "direct", "the process can call libc past fabsock: it uses dlmopen, or libc's symbols are sealed")   \
	X(MEET_FOLDER, "meet-folder", "the folder of FABSOCK_MEET is missing, read-only or full")                      \
	X(NOT_MET, "not-met", "nobody came to FABSOCK_MEET for it: the peer is a proxy, on another host, or not busy") \
	X(NO_PROOF, "no-proof",                                                                                        \
	  "the kernel did not show its first packet to one end, so that end cannot prove itself")                      \
	X(WRONG_PROOF, "wrong-proof", "the process that came to FABSOCK_MEET for it does not hold its other end")      \
	X(SWITCHED_OFF, "switched-off", "the process was switched off: run fabsock on")                                \
	X(PEER_OFF, "peer-off", "the peer's process was switched off")                                                 \
	X(NAT, "nat", "address translation lies between its ends")                                                     \
	X(NO_DIAG, "no-diag", "nothing shows who holds the peer's socket: no /proc, or another network namespace")     \
	X(NO_NETLINK, "no-netlink", "AF_NETLINK is denied, so its route is unknown: set FABSOCK_NETWORKS")             \
	X(SANDBOX, "sandbox", "a sandbox denies AF_UNIX sockets, connect, eventfd, epoll or memfd_create")             \
	X(UNPROVEN, "unproven", "a process has claimed the other end, but has not proved that it holds it")            \
	X(KEY_OWNER, "key-owner", "the key file belongs to neither the process's user nor root")                       \
	X(UNREADABLE_KEY, "unreadable-key", "the process may not open the key file")                                   \
	X(BULK, "bulk", "it moves bulk between hosts, which the kernel does better on this path")                      \
	X(FAR, "far", "its round trip is too long for a transport without RDMA to gain")                               \
	X(SPARSE, "sparse", "its peer gets too few calls for a transport without RDMA to gain")                        \
	X(UNBATCHED, "unbatched", "too few of its messages share a system call to pay for switching threads")          \
	X(INLINE, "inline", "the process makes system calls that pass libc by, as Go does: try --rewrite")             \
	X(COUNTERS, "counters", "the kernel's byte counters miss some of its traffic")                                 \
	X(UNREAD, "unread", "bytes lay unread on its link, and the kernel holds them now")                             \
	X(CUT, "cut", "its kernel connection did not answer a keep-alive probe")                                       \
	X(ROUTE, "route", "a side connection might take another route than it does, or pass its IPsec by")             \
	X(PROXY, "proxy", "its two ends saw different first packets, so a proxy lies between them")                    \
	X(SETTINGS, "settings", "the process started with a bad setting: run fabsock doctor --pid")                    \
	X(NO_REWRITER, "no-rewriter", "rewriting needs x86-64, libfabsock_rewrite.so and no setuid or capabilities")   \
	X(UNSAFE_SITE, "unsafe-site", "one of its system call sites cannot be rewritten safely")                       \
	X(GO_VERSION, "go-version", "its Go is not one of 1.19 to 1.26, or its tables are damaged")                    \
	X(SEALED_CODE, "sealed-code", "a policy forbids writable code")

#define REASON_CONSTANT(constant, name, words) REASON_##constant,
enum reason { REASONS(REASON_CONSTANT) REASON_COUNT };

/* These take any number, and answer "unknown" for one that they do not know. */
const char *path_name(unsigned path);
const char *reason_name(unsigned reason);
const char *reason_words(unsigned reason);
/* For the negative errno of a call that should have made a descriptor. */
enum reason reason_of_refusal(long error);
