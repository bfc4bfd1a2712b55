package run

import (
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// useDirectory leaves on PATH only a getent and an id that know two users whom /etc/passwd doesn't, as with LDAP.
func useDirectory(t *testing.T) {
	dir := t.TempDir()
	for name, script := range map[string]string{
		"getent": `case $3 in ada|54321) echo ada:x:54321:54322:Ada:/home/ada:/bin/dash;; bad) echo bad:x:-1:5::/:;; *) exit 2;; esac`,
		"id":     `echo 54322 5000`,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
	}
	t.Setenv("PATH", dir)
}

func TestFindUser(t *testing.T) {
	useDirectory(t)
	present := User{Credential: syscall.Credential{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid()), NoSetGroups: true}}
	ada := func(gid uint32) User {
		return User{
			Credential: syscall.Credential{Uid: 54321, Gid: gid, Groups: []uint32{54322, 5000}},
			variables:  []string{"HOME=/home/ada", "USER=ada", "LOGNAME=ada", "SHELL=/bin/dash"},
		}
	}
	noAccount := User{syscall.Credential{Uid: 54999, Gid: 54999}, []string{"HOME=/", "USER=54999", "LOGNAME=54999"}}
	for _, tc := range []struct {
		name, user, sudoUID, sudoGID string
		want                         User
	}{
		{"without sudo", "", "", "", present},
		{"sudo by the present user", "", strconv.Itoa(os.Geteuid()), "7", present},
		{"the caller of sudo", "", "54321", "", ada(54322)},
		{"a caller who used newgrp", "", "54321", "5000", ada(5000)},
		{"a name wins over sudo", "ada", "54999", "7", ada(54322)},
		{"a uid", "54321", "", "", ada(54322)},
		{"a uid with no account", "54999", "", "", noAccount},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Setenv("SUDO_UID", tc.sudoUID)
			t.Setenv("SUDO_GID", tc.sudoGID)
			got, err := FindUser(tc.user)
			require.NoError(t, err)
			require.Equal(t, tc.want, got)
		})
	}
}

func TestAUserWhoCannotBeFoundIsNeverRoot(t *testing.T) {
	useDirectory(t)
	for name, says := range map[string]string{
		"no-one": `there is no user "no-one"`, "-1": "there is no user", "4294967296": "there is no user",
		"bad": `read the ids of user "bad"`,
	} {
		_, err := FindUser(name)
		require.ErrorContains(t, err, says, name)
	}
}

func TestWithoutGetentUsersComeFromTheFiles(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	root, err := FindUser("root")
	require.NoError(t, err)
	require.Zero(t, root.Credential.Uid)
	require.Contains(t, root.variables, "USER=root")
}

func TestSudosVariablesBecomeTheUsers(t *testing.T) {
	env := func() []string { return []string{"HOME=/root", "SUDO_UID=54321", "MAIL=/var/mail/root", "LANG=C"} }
	require.Equal(t, []string{"LANG=C", "HOME=/home/ada"}, User{variables: []string{"HOME=/home/ada"}}.environment(env()))
	require.Equal(t, env(), User{}.environment(env()), "the present user keeps them all")
}
