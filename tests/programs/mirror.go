// The mirror of README.md, in Go, whose runtime makes its own system calls.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func serve(protocol, address string) {
	listener := must(net.Listen("tcp", address))
	if protocol == "http" {
		log.Fatal(http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
			body := must(io.ReadAll(request.Body))
			reply.Header().Set("Content-Length", fmt.Sprint(len(body)))
			must(reply.Write(body))
		})))
	}
	for {
		connection := must(listener.Accept())
		go func() {
			must(io.Copy(connection, connection))
			check(connection.Close())
		}()
	}
}

// connect returns a function that exchanges one message.
func connect(protocol, address string) func([]byte) []byte {
	if protocol == "http" {
		client := http.Client{Transport: &http.Transport{}}
		return func(message []byte) []byte {
			reply := must(client.Post("http://"+address, "application/octet-stream", bytes.NewReader(message)))
			defer reply.Body.Close()
			return must(io.ReadAll(reply.Body))
		}
	}
	connection := must(net.Dial("tcp", address))
	return func(message []byte) []byte {
		must(connection.Write(message))
		returned := make([]byte, len(message))
		must(io.ReadFull(connection, returned))
		return returned
	}
}

func converse(exchange func([]byte) []byte, sent []byte) (returned []byte) {
	unsent := bytes.NewBuffer(sent)
	for count := 0; unsent.Len() > 0; count++ {
		returned = append(returned, exchange(unsent.Next(1<<(count%17)))...)
	}
	return returned
}

func main() {
	role, protocol, address := os.Args[1], os.Args[2], "127.0.0.1:"+os.Args[3]
	if role == "server" {
		serve(protocol, address)
	}
	sent := must(os.ReadFile("sent"))
	var conversations sync.WaitGroup
	for number := 0; number < 3; number++ {
		file := fmt.Sprint("returned-", number)
		conversations.Add(1)
		go func() {
			defer conversations.Done()
			check(os.WriteFile(file, converse(connect(protocol, address), sent), 0o644))
		}()
	}
	conversations.Wait()
}
