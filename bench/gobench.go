// For bench/rewrite: `gobench KIND PORT` serves, and `gobench KIND PORT CONNECTIONS SECONDS` prints a rate of requests.
// KIND is echo, with messages of 64 bytes, or http.
package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync/atomic"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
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

func serve(kind, address string) {
	listener := must(net.Listen("tcp", address))
	if kind == "http" {
		panic(http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
			io.WriteString(reply, "hello")
		})))
	}
	for {
		go echo(must(listener.Accept()))
	}
}

// Returns a function that makes one request on a connection of its own.
func connect(kind, address string) func() {
	if kind == "http" {
		client := http.Client{Transport: &http.Transport{}}
		return func() {
			reply := must(client.Get("http://" + address))
			must(io.Copy(io.Discard, reply.Body))
			reply.Body.Close()
		}
	}
	connection, message := must(net.Dial("tcp", address)), make([]byte, 64)
	return func() {
		must(connection.Write(message))
		must(io.ReadFull(connection, message))
	}
}

func main() {
	kind, address := os.Args[1], "127.0.0.1:"+os.Args[2]
	if len(os.Args) == 3 {
		serve(kind, address)
	}
	var requests int64
	for i := must(strconv.Atoi(os.Args[3])); i > 0; i-- {
		go func(request func()) {
			for ; ; atomic.AddInt64(&requests, 1) {
				request()
			}
		}(connect(kind, address))
	}
	began := time.Now()
	time.Sleep(must(time.ParseDuration(os.Args[4] + "s")))
	fmt.Println(float64(atomic.LoadInt64(&requests)) / time.Since(began).Seconds())
}
