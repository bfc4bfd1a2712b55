package mps

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// command is one line from a front end, and the reply so far. Its methods need the daemon's lock.
type command struct {
	*daemon
	caller
	args  wire.Words
	reply wire.Words
	// quit means that the reply is the daemon's exit.
	quit bool
}

var commands = map[string]func(*command){
	"get_server_list":        (*command).serverList,
	"get_server_status":      (*command).serverStatus,
	"start_server":           (*command).startServer,
	"shutdown_server":        (*command).shutdownServer,
	"get_client_list":        (*command).clientList,
	"get_device_client_list": (*command).deviceClientList,
	"ps":                     (*command).ps,
	"terminate_client":       (*command).terminateClient,
	"quit":                   (*command).quitDaemon,

	"get_default_active_thread_percentage": (*command).getDefaultPercentage,
	"set_default_active_thread_percentage": (*command).setDefaultPercentage,
	"get_active_thread_percentage":         (*command).getPercentage,
	"set_active_thread_percentage":         (*command).setPercentage,
	"get_default_device_pinned_mem_limit":  (*command).getDefaultMemory,
	"set_default_device_pinned_mem_limit":  (*command).setDefaultMemory,
	"get_device_pinned_mem_limit":          (*command).getMemory,
	"set_device_pinned_mem_limit":          (*command).setMemory,
	"get_default_client_priority":          (*command).getPriority,
	"set_default_client_priority":          (*command).setPriority,
}

func (d *daemon) serveFrontEnd(from caller) {
	d.log.printf("NEW UI")
	defer d.log.printf("UI closed")
	from.Reply(nil, nil)
	for {
		line, err := from.Receive()
		if err != nil {
			return
		}
		d.log.printf("Cmd:%s", line[0])
		name, args, _ := strings.Cut(strings.TrimSpace(line[0]), " ")
		c := &command{daemon: d, caller: from, args: strings.Fields(args)}
		if run, ok := commands[name]; ok && (name != "get_server_status" || d.since550()) {
			d.update(func() { run(c) })
		} else {
			c.replyf(`Unknown command "%s"`, name)
		}
		if !c.quit {
			from.Reply(c.reply, nil)
		}
	}
}

func (c *command) replyf(format string, args ...any) {
	c.log.printf(format, args...)
	c.reply = append(c.reply, fmt.Sprintf(format, args...))
}

// number reads an argument as atoi would.
func (c *command) number(i int) int { return max(c.args.Int(i), 0) }

// find returns the server that an argument names, or says that there is none.
func (c *command) find(i int) *server {
	if c.server != nil && c.server.process.Pid == c.number(i) {
		return c.server
	}
	c.replyf("Server %d not found", c.number(i))
	return nil
}

// findReady is find, but only logs that a server is still starting.
func (c *command) findReady(i int) *server {
	s := c.find(i)
	if s != nil && s.conn == nil {
		c.log.printf("Server %d is <busy>", s.process.Pid)
		return nil
	}
	return s
}

// mayActFor reports whether the caller is root or that uid, and says so if not.
func (c *command) mayActFor(uid int, action string) bool {
	switch {
	case c.UID == 0 || c.UID == uid:
		return true
	case c.since550():
		c.replyf("Insufficient privileges for UID %d. Only the root user may %s.", c.UID, action)
	default:
		c.replyf("Insufficient privileges for UID %d", c.UID)
	}
	return false
}

func (c *command) serverList() {
	if c.server != nil {
		c.replyf("%d", c.server.process.Pid)
	}
}

func (c *command) serverStatus() {
	if len(c.args) == 0 {
		c.replyf("A server PID is required")
		return
	}
	switch s := c.find(0); {
	case s == nil:
	case s.conn == nil && s.stopping, s.report().Faulted:
		c.replyf("FAULT")
	case s.conn == nil:
		c.replyf("INITIALIZING")
	default:
		c.replyf("ACTIVE")
	}
}

func (c *command) startServer() {
	switch {
	case c.args.At(0) != "-uid" || len(c.args) < 2:
		c.replyf("A user id (UID) is required to start a new server")
	case !c.mayActFor(c.number(1), "start server for another user"):
	case len(c.quitWaiters) > 0:
		c.replyf("The MPS control daemon is shutting down")
	default:
		c.pending = append(c.pending, &waiter{uid: c.serverUID(c.number(1)), launches: 1})
	}
}

func (c *command) shutdownServer() {
	s := c.find(0)
	if s == nil || !c.mayActFor(s.uid, "shutdown another user's server") {
		return
	}
	s.draining = true
	if c.args.At(1) == "-f" {
		s.force()
	}
}

func (c *command) clientList() {
	if s := c.findReady(0); s != nil {
		for _, client := range s.report().Clients {
			c.replyf("%d", client.PID)
		}
	}
}

func (c *command) deviceClientList() {
	s := c.server
	if len(c.args) > 0 {
		s = c.findReady(0)
	}
	if s == nil {
		return
	}
	for _, client := range s.report().Clients {
		for _, uuid := range client.GPUs {
			c.replyf("%s %d %s", uuid, client.PID, commandOf(client.PID))
		}
	}
}

func (c *command) ps() {
	s := c.server
	if c.args.At(0) == "-p" {
		s = c.findReady(1)
		if s == nil {
			c.replyf("Server %d not found", c.number(1))
			c.replyf("")
			return
		}
	}
	if s == nil || s.conn == nil {
		c.replyf("Server not found")
		return
	}
	const row = "%-9v %-4v %-9v %-24.22v %-12v %v"
	c.replyf(row, "PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND")
	for _, client := range s.report().Clients {
		namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", client.PID))
		for id, uuid := range client.GPUs {
			c.replyf(row, client.PID, id, s.process.Pid, uuid, strings.Trim(namespace, "pid:[]"), commandOf(client.PID))
		}
	}
}

func commandOf(pid int) string {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	program, _, _ := strings.Cut(string(line), "\x00")
	return program
}

func (c *command) terminateClient() {
	s := c.findReady(0)
	if s == nil {
		c.replyf("Server %d not found!", c.number(0))
		c.replyf("1")
		return
	}
	if !c.mayActFor(s.uid, "terminate clients on another user's server") {
		c.replyf("1")
		return
	}
	if _, err := wire.Ask("terminate", strconv.Itoa(s.process.Pid), c.args.At(1)); err != nil {
		c.replyf("Invalid process %d!", c.number(1))
		c.replyf("1")
		return
	}
	c.replyf("0")
}

func (c *command) quitDaemon() {
	if !c.privileged {
		c.replyf("Not enough privilege to execute quit command")
		return
	}
	c.quit = true
	c.quitWaiters = append(c.quitWaiters, c.Conn)
	if c.args.At(0) != "-t" {
		return
	}
	c.log.printf("quit command issued with timeout of %d", c.number(1))
	time.AfterFunc(time.Duration(c.number(1))*time.Second, func() {
		c.update(func() {
			if c.server != nil {
				c.log.printf("Force shutting down server %d", c.server.process.Pid)
				c.server.force()
			}
		})
	})
}
