// A Go program for rewrite.bats. Most scenarios start this program again as an echo server, and check every byte.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const warmUp = 1000 // requests

var moved int64

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func require(condition bool, details ...any) {
	if !condition {
		panic(fmt.Sprint(details...))
	}
}

func echo(connection net.Conn) {
	defer connection.Close()
	for buffer := make([]byte, 4096); ; {
		count, err := connection.Read(buffer)
		if err != nil {
			return
		}
		connection.Write(buffer[:count])
	}
}

// It ends when its parent does.
func serve() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr())
	go func() {
		io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	for {
		go echo(must(listener.Accept()))
	}
}

var server *exec.Cmd
var address string

func dial() net.Conn {
	if server == nil {
		server = exec.Command("/proc/self/exe", "serve")
		server.Stderr = os.Stderr
		must(server.StdinPipe())
		output := must(server.StdoutPipe())
		check(server.Start())
		must(fmt.Fscanln(output, &address))
	}
	return must(net.Dial("tcp", address))
}

func exchange(connection io.ReadWriter, seed int64, requests int) {
	dice := rand.New(rand.NewSource(seed))
	var sent, received [2048]byte
	for ; requests > 0; requests-- {
		size := 1 + dice.Intn(len(sent))
		dice.Read(sent[:size])
		must(connection.Write(sent[:size]))
		must(io.ReadFull(connection, received[:size]))
		require(bytes.Equal(sent[:size], received[:size]), "wrong bytes")
		atomic.AddInt64(&moved, 2*int64(size))
	}
}

// Runs `disturb` again and again while so many connections are busy.
func underLoad(connections, requests int, disturb func()) {
	var group sync.WaitGroup
	var done int32
	for i := 0; i < connections; i++ {
		group.Add(1)
		go func(connection net.Conn, seed int64) {
			defer group.Done()
			exchange(connection, seed, requests)
			check(connection.Close())
		}(dial(), int64(i))
	}
	go func() {
		group.Wait()
		atomic.StoreInt32(&done, 1)
	}()
	for atomic.LoadInt32(&done) == 0 {
		disturb()
	}
}

func collect() {
	var profile bytes.Buffer
	check(pprof.StartCPUProfile(&profile))
	underLoad(16, 1500, func() {
		runtime.GC()
		pprof.Lookup("goroutine").WriteTo(io.Discard, 2)
		syscall.Kill(os.Getpid(), syscall.SIGPROF)
	})
	pprof.StopCPUProfile()
	require(profile.Len() > 0, "no profile")
}

func mappings() int {
	return bytes.Count(must(os.ReadFile("/proc/self/maps")), []byte("\n"))
}

// A goroutine that ends while it is locked to its thread takes the thread with it.
func threads() {
	connection := dial()
	exchange(connection, 0, warmUp)
	before := mappings()
	for i := 0; i < 1000; i++ {
		done := make(chan bool)
		go func() {
			runtime.LockOSThread()
			exchange(connection, int64(i), 10)
			done <- true
		}()
		<-done
	}
	require(mappings() < before+200, "mappings grew from ", before, " to ", mappings())
}

// The extra files land on the numbers of this process's epoll set and sockets.
func children() {
	file := must(os.Open("/dev/null"))
	underLoad(4, 8000, func() {
		child := exec.Command("/bin/true")
		child.ExtraFiles = []*os.File{file, file, file, file, file, file, file, file}
		check(child.Run())
		require(errors.Is(exec.Command("/no/such/program").Run(), os.ErrNotExist))
	})
}

// The child reads the answer that lay on the link, and goes on.
func pass() {
	connection := dial()
	exchange(connection, 0, 20*warmUp)
	must(connection.Write([]byte("for the child")))
	child := exec.Command("/proc/self/exe", "inherit")
	child.ExtraFiles = []*os.File{must(connection.(*net.TCPConn).File())}
	child.Stderr = os.Stderr
	check(child.Run())
	check(syscall.SetNonblock(int(child.ExtraFiles[0].Fd()), true))
	exchange(connection, 2, warmUp)
}

func inherit() {
	connection := must(net.FileConn(os.NewFile(3, "socket")))
	text := make([]byte, len("for the child"))
	must(io.ReadFull(connection, text))
	require(string(text) == "for the child", text)
	exchange(connection, 1, warmUp)
}

func deadlines() {
	connection := dial()
	for round := int64(0); round < 10; round++ {
		exchange(connection, round, warmUp)
		deadline := time.Now().Add(10 * time.Millisecond)
		check(connection.SetDeadline(deadline))
		_, err := connection.Read(make([]byte, 1))
		require(os.IsTimeout(err) && !time.Now().Before(deadline), err)
		check(connection.SetDeadline(time.Time{}))
	}
	time.AfterFunc(10*time.Millisecond, func() { connection.Close() })
	_, err := connection.Read(make([]byte, 1))
	require(errors.Is(err, net.ErrClosed), err)
}

// No thread may keep the old ids, the library's own included.
func setuid() {
	group := 0
	underLoad(4, 3000, func() {
		time.Sleep(10 * time.Millisecond)
		group++
		check(syscall.Setgid(group))
		requireOnEachThread(fmt.Sprintf("Gid:\t%d\t%[1]d\t%[1]d", group))
	})
	connection := dial()
	exchange(connection, 0, warmUp)
	check(syscall.Setuid(65534))
	exchange(connection, 1, warmUp)
	exchange(dial(), 2, 50*warmUp) // a socket of the old user's stays on the kernel
	requireOnEachThread("Uid:\t65534\t65534\t65534")
}

// One that has been joined may still be listed for a moment.
func requireOnEachThread(line string) {
	for _, path := range must(filepath.Glob("/proc/self/task/*/status")) {
		for tries := 0; ; tries++ {
			status, err := os.ReadFile(path)
			if err != nil || strings.Contains(string(status), line) {
				break
			}
			require(tries < 100, string(status))
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// The server is stopped for a while, and at last killed. What it had echoed arrives, and then an end.
func peer() {
	connection := dial()
	exchange(connection, 0, 10*warmUp)
	check(server.Process.Signal(syscall.SIGSTOP))
	time.AfterFunc(300*time.Millisecond, func() { server.Process.Signal(syscall.SIGCONT) })
	exchange(connection, 1, 10*warmUp)
	must(connection.Write([]byte("ab")))
	must(connection.Read(make([]byte, 1)))
	check(server.Process.Kill())
	rest, err := io.ReadAll(connection)
	require(string(rest) == "b" && err == nil, rest, err)
}

func describe() {
	own := must(os.Stat("/proc/self/exe"))
	fmt.Printf("%q\n%q\n", os.Args, os.Environ())
	fmt.Println(must(os.Executable()), own.Size(), len(must(os.ReadFile(fmt.Sprintf("/proc/%d/exe", os.Getpid())))))
	fmt.Printf("%q %q\n", must(os.ReadFile("/proc/self/comm")), must(os.ReadFile("/proc/self/cmdline")))
	fmt.Println(must(syscall.Open("/dev/null", 0, 0)))
}

func await() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	fmt.Println("waiting")
	fmt.Println(<-signals)
	time.Sleep(time.Hour)
}

func fault() {
	defer func() { fmt.Println(recover()) }()
	exchange(dial(), 0, warmUp)
	*(*int)(nil) = 1
}

func main() {
	map[string]func(){
		"serve": serve, "collect": collect, "threads": threads, "children": children, "pass": pass,
		"inherit": inherit, "deadlines": deadlines, "setuid": setuid, "peer": peer, "describe": describe,
		"await": await, "fault": fault,
		"echo":  func() { underLoad(4, 5000, func() { time.Sleep(time.Millisecond) }) },
		"many":  func() { underLoad(2000, 100, func() { time.Sleep(time.Millisecond) }) },
		"exit":  func() { os.Exit(must(strconv.Atoi(os.Args[2]))) },
		"again": func() { check(syscall.Exec("/proc/self/exe", []string{os.Args[0], "echo"}, os.Environ())) },
	}[os.Args[1]]()
	if server != nil {
		fmt.Println(moved)
	}
}
