package run

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/spelling"
)

// User is who a command runs as.
type User struct {
	Credential syscall.Credential
	// variables are those that a login would set. There are none for the present user.
	variables []string
}

// FindUser looks up a name or a uid. Empty means whoever called sudo, or else the present user.
func FindUser(name string) (User, error) {
	if name != "" {
		return lookUp(name)
	}
	uid := os.Getenv("SUDO_UID")
	if uid == "" || uid == strconv.Itoa(os.Geteuid()) {
		return User{Credential: syscall.Credential{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid()), NoSetGroups: true}}, nil
	}
	caller, err := lookUp(uid)
	if gid, unset := parseID(os.Getenv("SUDO_GID")); unset == nil { // The caller may have used newgrp.
		caller.Credential.Gid = gid
	}
	return caller, err
}

func lookUp(name string) (User, error) {
	account, shell, err := findAccount(name)
	if err != nil {
		uid, notNumber := parseID(name)
		if notNumber != nil {
			return User{}, fmt.Errorf("there is no user %s; give a name from `getent passwd`, or a uid", spelling.Quote(name))
		}
		return User{syscall.Credential{Uid: uid, Gid: uid}, []string{"HOME=/", "USER=" + name, "LOGNAME=" + name}}, nil
	}
	u := User{variables: []string{"HOME=" + account.HomeDir, "USER=" + account.Username, "LOGNAME=" + account.Username}}
	if shell != "" {
		u.variables = append(u.variables, "SHELL="+shell)
	}
	groups, err := findGroups(account)
	var ids []uint32
	for _, text := range append([]string{account.Uid, account.Gid}, groups...) {
		id, malformed := parseID(text)
		ids, err = append(ids, id), errors.Join(err, malformed)
	}
	if err != nil {
		return User{}, fmt.Errorf("read the ids of user %s: %w", spelling.Quote(name), err)
	}
	u.Credential = syscall.Credential{Uid: ids[0], Gid: ids[1], Groups: ids[2:]}
	return u, nil
}

// findAccount asks getent first: a static program can read only /etc/passwd, and so knows no LDAP user.
func findAccount(name string) (account *user.User, shell string, err error) {
	// libc would wrap a number that is no uid around, and so take 4294967296 for root.
	if _, err := parseID(name); err != nil && strings.Trim(name, "+- 0123456789") == "" {
		return nil, "", err
	}
	entry, _ := exec.Command("getent", "passwd", "--", name).Output()
	if f := strings.Split(strings.TrimSpace(string(entry)), ":"); len(f) == 7 {
		return &user.User{Username: f[0], Uid: f[2], Gid: f[3], HomeDir: f[5]}, f[6], nil
	}
	account, err = user.Lookup(name)
	if err != nil {
		account, err = user.LookupId(name)
	}
	return account, "", err
}

func findGroups(account *user.User) ([]string, error) {
	if groups, err := exec.Command("id", "-G", "--", account.Username).Output(); err == nil {
		return strings.Fields(string(groups)), nil
	}
	return account.GroupIds()
}

func parseID(text string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err
}

// lookPath finds a command with the user's rights. Root has fewer in a home on NFS, and more elsewhere.
func (u User) lookPath(command string) (path string, err error) {
	if u.Credential.NoSetGroups { // The present user.
		return exec.LookPath(command)
	}
	groups := make([]int, len(u.Credential.Groups))
	for i, gid := range u.Credential.Groups {
		groups[i] = int(gid)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // Never unlocked, so that nothing else runs with these ids.
		// Each of these is for this thread alone. They fail only where starting the command will too.
		_, _, _ = unix.Setgroups(groups), unix.Setfsgid(int(u.Credential.Gid)), unix.Setfsuid(int(u.Credential.Uid))
		path, err = exec.LookPath(command)
	}()
	<-done
	return path, err
}

// environment turns the variables that sudo set for root into the user's.
func (u User) environment(env []string) []string {
	if u.variables == nil {
		return env
	}
	for _, name := range []string{"SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_HOME", "SUDO_COMMAND", "MAIL"} {
		env = edits.UnsetEnv(env, name)
	}
	return edits.SetEnv(env, u.variables)
}
